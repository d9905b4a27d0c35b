"""The `mila` command."""

import signal
import sys

from mila import _native


def main() -> int:
    # The command handles Ctrl-C itself, and Python's handler would only keep it from ending the process.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.command(["mila", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
