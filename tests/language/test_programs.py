"""Runs each program under `programs/`. `harness` says how they state their results."""

import gk
import harness
import pytest

PROGRAMS = harness.programs()
CASES = [
    pytest.param(program, case, options, id=f"{program.name}:{case}{'/' * bool(k)}{k or ''}")
    for program in PROGRAMS
    for k, options in enumerate(program.option_sets)
    for case in program.cases
]


@pytest.mark.parametrize(("program", "case", "options"), CASES)
def test_results(program, case, options, any_device, capfd):
    program.run(case, options, any_device, capture=capfd)


class AlsoCompiledForCuda:
    """A kernel that hands NVRTC the source for each call that gets as far as running."""

    def __init__(self, kernel, options):
        self._kernel, self._math = kernel, options.get("math", "ieee")

    def __getattr__(self, name):
        return getattr(self._kernel, name)

    def __call__(self, *args, **keywords):
        harness.compile_cuda(self._kernel.dump(*args, target="cuda", **keywords), self._math)
        return self._kernel(*args, **keywords)


@pytest.mark.slow
@pytest.mark.parametrize(("program", "case", "options"), CASES)
def test_nvrtc_accepts(program, case, options, capfd):
    if harness.cuda_devices() or not harness.selected(["nvrtc"]):
        pytest.skip("CUDA source is run on the GPU, or nvrtc is not in GK_TEST_DEVICES")
    program.run(case, options, gk.device("reference"), capture=capfd, wrap=AlsoCompiledForCuda)


@pytest.mark.parametrize("program", [p for p in PROGRAMS if p.errors], ids=lambda p: p.name)
def test_compile_errors(program):
    with pytest.raises(gk.CompileError) as caught:
        gk.load(program.path, **eval(f"dict({program.option_sets[0]})"))
    found = {}
    for diagnostic in caught.value.diagnostics:
        # Without the excerpt, which holds the expected text itself.
        text = " ".join([diagnostic.message, diagnostic.help or "", *diagnostic.notes])
        found[diagnostic.span.line] = f"{found.get(diagnostic.span.line, '')} {text}".strip()
    problems = [f"line {n}: unexpected: {found[n]}" for n in found.keys() - program.errors.keys()]
    for number, texts in program.errors.items():
        if number not in found:
            problems.append(f"line {number}: no error: {program.lines[number - 1].strip()}")
        elif not all(text in found[number] for text in texts):
            problems.append(f"line {number}: {texts} is not in: {found[number]}")
    assert not problems, "\n".join(problems)
    assert caught.value.line == min(program.errors)


def test_every_program_states_something():
    assert [p.name for p in PROGRAMS if bool(p.cases) == bool(p.errors)] == []
