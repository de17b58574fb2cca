"""Takes the collisions out of a reverse sweep.

The reverse of a read adds to the adjoint of the element that was read, and many iterations may have
read one element. Atomic additions are always right for that, but they are slow and their order
varies. Where the subscripts show who reads what, the additions move to a nest in which each
element has one owner. That nest computes again the little that its additions need.
"""
