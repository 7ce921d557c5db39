"""The names of the channels in which a trace is stored. docs/storage.md describes their values.

A trace is stored as pending writes on the checkpoint that its tasks ran from, in channels that no graph
reads. It therefore shares the thread's stored messages, and is copied, pruned and redacted with that
checkpoint.
"""

TRACE_PREFIX = "__trace__:"
ATTEMPT = TRACE_PREFIX + "attempt"  # one execution of one task
STOP = TRACE_PREFIX + "stop"  # the nodes at which a run stopped with tasks pending, and the reason
ANSWERS = TRACE_PREFIX + "answers"  # the user's answers to interrupts
# The errors and arguments of an attempt or a stop. They can quote any text, so they are erased separately.
QUOTED_TEXT = TRACE_PREFIX + "quoted"
FILE_VERSION = TRACE_PREFIX + "file"  # a file's content before and after a write or a restore
