"""The `tightfit` command, which the native module holds."""

import signal
import sys

from . import _native


def main() -> int:
    # Python has changed these, which the command and the program that it runs must not notice.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.command(["tightfit", *sys.argv[1:]])
