"""While the `fastctr` command imports torch, Ctrl-C and SIGTERM end it quietly, and no garbage is sought.

The package imports this first, since `fastctr.cli` runs only after all of it has loaded. In any other
program it does nothing.
"""

import atexit
import gc
import os
import signal
import sys


def _is_the_command() -> bool:
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python is still looking for the module, whose name precedes its arguments.
        return sys.orig_argv[-len(sys.argv)] in ("fastctr", "-mfastctr")
    return os.path.basename(program) == "fastctr"


def _exit(number: int, frame: object) -> None:
    """There is nothing to clear up before a command runs, or after it."""
    os._exit(128 + number)


def finish() -> None:
    """Searching torch's objects for cycles, as they load and again at the exit, would take over a second."""
    if IS_THE_COMMAND:
        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)


IS_THE_COMMAND = _is_the_command()
if IS_THE_COMMAND:
    gc.disable()
    for _number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(_number) != signal.SIG_IGN:
            signal.signal(_number, _exit)
