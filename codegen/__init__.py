"""Turns a kernel's typed IR into a program for the host and CUDA or OpenCL C for the device.

Nothing here opens a device. Start with `plan.py`, which defines what the runtime receives, and then
read the two lists of passes: `planning.planner.optimise` and `lower.py`.

These words have one meaning throughout:

- nest: an `ir.Nest`, which is a parallel loop or a whole-array expression. It has axes, a body, and
  perhaps reductions. A map is a nest with no reductions.
- site: one piece of device work in a plan. A variant is a site's source for one class of launches,
  and its guard is the test that recognises that class.
- entry point: a function that the host launches (a kernel, to CUDA and OpenCL). A stage is an entry
  point before it is printed.
- group: threads that share memory and barriers (a CUDA block, or an OpenCL work-group). A warp is
  32 neighbouring threads of a group.
- lane: a position among neighbouring iterations that are worked on side by side, whether in a wide
  access, a vector or a block of a reduction. It never means a thread.
- turn: one time round a loop. A step is one advance of a loop's index, or the size of that advance.
- scratch: global memory that the host allocates for one launch. A slot is the part of it that
  belongs to one thread or one group.
- tile: a block of iterations that one thread or one group runs together, or the elements they read.
- family: arrays that may share storage.
- exact: an exact operation is known not to wrap. An exact reduction gives the same result in any
  order, as an integer sum does.

A reduction's blocks, runs and steps are those that `dsl.ir.order` defines.
"""
