"""What the command's exit status means."""

import enum


class ExitCode(enum.IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    # As a shell reports SIGINT and SIGPIPE.
    INTERRUPTED = 130
    READER_GONE = 141
