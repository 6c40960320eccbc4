import signal
import sys

from .cli import main

sys.setrecursionlimit(5000)  # the compiler recurses once for each clause of a long `cond`
# Python cannot handle a signal while the emulator runs, so Ctrl-C and `| head` end the process.
signal.signal(signal.SIGINT, signal.SIG_DFL)
if hasattr(signal, "SIGPIPE"):
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
sys.exit(main())
