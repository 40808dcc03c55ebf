"""The native side of the thread pool: kernels that hand out a program's tasks.

The caller publishes one step at a time as a range of tickets, and works on it too. Tickets only ever count up, so a
worker that was paused for any length of time can't claim a task of a step that has ended.
"""

import time

from .instruction_sets import InstructionSet
from ...jit.vectors import I32, Address, Code, Value, Variable

# A program has one row of words for each call. A step's first row also says how many calls and tasks it has.
ENTRY, CALLS, TASKS, ARGUMENTS, ROW_WORDS = 0, 1, 2, 3, 32
# The mailbox, in words. What the caller writes shares a cache line; each counter has its own.
THREADS, ROW, FIRST_TICKET, LIMIT, CLAIMED, FINISHED, MAILBOX_WORDS = 0, 1, 2, 3, 16, 32, 48

LINGER_NS = 300_000  # Long enough to stay awake between the calls of one model, since waking takes 50 us or more.
SPINS_BEFORE_YIELD = 128  # A few microseconds. After that, a thread that shares this core may have real work.


def lead(
    code: Code, isa: InstructionSet, task: Value, thread: Value, *, mailbox: Address, rows: Value, stop: Value
) -> None:
    """Run the program whose rows lie between two addresses."""
    position = Variable(code, rows)
    with code.loop() as leave_if:
        row = position.value
        leave_if(row >= stop)
        tasks = code.address(row).word(TASKS)
        alone = tasks.equals(1) | mailbox.word(THREADS).equals(1)
        with code.when(alone):
            _run_tasks(code, row, code.integer(0), tasks, thread)
        with code.when(alone ^ 1):
            first = mailbox.word(LIMIT)
            (mailbox + 8 * ROW).store(row)
            (mailbox + 8 * FIRST_TICKET).store(first)
            (mailbox + 8 * LIMIT).atomic_add(tasks)
            _take_tasks(code, mailbox, thread)
            spins = Variable(code, code.integer(0))
            with code.loop() as stop_waiting_if:
                stop_waiting_if((mailbox + 8 * FINISHED).acquire() >= first + tasks)
                _wait_a_moment(code, isa, spins)
        position.value = row + code.address(row).word(CALLS) * (8 * ROW_WORDS)


def follow(code: Code, isa: InstructionSet, task: Value, thread: Value, *, mailbox: Address) -> None:
    """Work on steps as they appear, and return when none has for a while."""
    spins, deadline = Variable(code, code.integer(0)), Variable(code, _now(code) + LINGER_NS)
    with code.loop() as leave_if:
        leave_if(thread >= (mailbox + 8 * THREADS).acquire())
        with code.when((mailbox + 8 * CLAIMED).acquire() < (mailbox + 8 * LIMIT).acquire()):
            _take_tasks(code, mailbox, thread)
            spins.value, deadline.value = code.integer(0), _now(code) + LINGER_NS
        leave_if(_now(code) > deadline.value)
        _wait_a_moment(code, isa, spins)


def _take_tasks(code: Code, mailbox: Address, thread: Value) -> None:
    with code.loop() as leave_if:
        first = (mailbox + 8 * CLAIMED).acquire()
        left = (mailbox + 8 * LIMIT).acquire() - first
        threads = (mailbox + 8 * THREADS).acquire()
        leave_if((left <= 0) | (thread >= threads))
        # Long runs at first keep memory streaming, and short ones at the end keep the threads level.
        count = (left // (2 * threads)).at_least(1)
        with code.when((mailbox + 8 * CLAIMED).replace_if(first, first + count)):
            start = first - mailbox.word(FIRST_TICKET)
            _run_tasks(code, mailbox.word(ROW), start, start + count, thread)
            (mailbox + 8 * FINISHED).atomic_add(count)


def _run_tasks(code: Code, row: Value, start: Value, stop: Value, thread: Value) -> None:
    end = row + code.address(row).word(CALLS) * (8 * ROW_WORDS)
    with code.range(stop, start) as task, code.range(end, row, 8 * ROW_WORDS) as call:
        code.call_kernel(code.address(call).word(ENTRY), call + 8 * ARGUMENTS, task, thread)


def _wait_a_moment(code: Code, isa: InstructionSet, spins: Variable) -> None:
    spins.value += 1
    isa.pause(code)
    with code.when(spins.value > SPINS_BEFORE_YIELD):
        code.call("sched_yield", I32)


def _now(code: Code) -> Value:
    timespec = code.stack(16)
    code.call("clock_gettime", I32, I32(time.CLOCK_MONOTONIC), timespec.raw)
    return timespec.word(0) * 10**9 + timespec.word(1)
