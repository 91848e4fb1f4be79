"""What comes back from a child. It is forked from a new Python, since this one has computed with torch."""

import sys

from tests import launch

PROGRAM = """
import os, signal, sys
from zerotrain import InputError
from zerotrain.runtime.launch import children

class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(first + second)

def fail(error):
    raise error

def failure_of(work):
    try:
        children.call(work)
    except children.ChildFailure as failure:
        return failure

assert children.call(os.getppid) == os.getpid()
refused = failure_of(lambda: fail(InputError("no such file"))).error
assert (type(refused), str(refused)) == (InputError, "no such file")
odd = failure_of(lambda: fail(Unpicklable("a", "b"))).error
assert str(odd) == "Unpicklable: ab" and "in fail" in odd.__notes__[0]
killed = failure_of(lambda: os.kill(os.getpid(), signal.SIGKILL))
assert (killed.status, killed.error) == (-signal.SIGKILL, None)
assert "torch" not in sys.modules
"""


def test_a_result_an_error_and_a_kill_come_back():
    assert launch.run(sys.executable, "-c", PROGRAM).stderr == ""
