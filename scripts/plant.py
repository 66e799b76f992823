"""Plants one fault at a time in a copy of the tree, and fails unless the tests catch each.

Run it from anywhere: `python3 scripts/plant.py [FAULT...]`. It takes a build of core for each.
"""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
COPY = ROOT / "target/planted"
# Shared with no other build, or cargo would take the faulty core for the real one.
BUILDS = ROOT / "target/planted-builds"


@dataclass
class Fault:
    name: str
    file: str
    right: str
    wrong: str
    # `loom`, or a part of the names of the suite's tests.
    tests: str


FAULTS = [
    Fault(
        "a shrink forgets who uses the pages",
        "arena/growable.rs",
        ".filter(|block| block.users.are_done())",
        "",
        "random_programs",
    ),
    Fault(
        "the whole does not wait for its halves",
        "handles/buffer/uses.rs",
        "joined.earlier.iter().chain(&fences)",
        "joined.earlier.iter().chain(&fences[..0])",
        "views::",
    ),
    Fault(
        "a sleep does not wait for work that is being queued",
        "order/gate.rs",
        "state.is_asleep = true);\n        self.await_passes();",
        "state.is_asleep = true);",
        "loom",
    ),
    Fault(
        "a sleeping tag grows",
        "pool/place.rs",
        "shard.blocks.tag)).check_awake()?;",
        "shard.blocks.tag));",
        "loom",
    ),
    Fault(
        "pages change sides under work that is being queued",
        "order/gate.rs",
        "self.await_passes();\n        section()",
        "section()",
        "loom",
    ),
    Fault(
        "a page sleeps before its copy is done",
        "pool/sleep.rs",
        "|event| turn.await_copies(&**event)",
        "|_| Ok::<_, Error>(())",
        "sleep::",
    ),
    Fault(
        "a stream does not wait for a fence",
        "order/timeline.rs",
        "waiter.stream.wait(&*event)?;",
        "drop(event);",
        "random_programs",
    ),
    Fault(
        "a free forgets the other streams",
        "order/timeline.rs",
        "self.fences.is_empty() && self.graphs.is_empty()",
        "self.graphs.is_empty()",
        "random_programs",
    ),
    Fault(
        "host memory is reused under a copy",
        "transfer/mod.rs",
        "host.busy_until(self.timeline.fence());",
        "",
        "random_transfers",
    ),
    Fault(
        "a view is unmapped early",
        "vm/views.rs",
        "f.iter().all(Fence::is_done)",
        "!f.is_empty()",
        "policy",
    ),
    Fault(
        "the footer is not checked",
        "debug/inspect/retire.rs",
        "after.compare(facts, [footer])",
        "after.compare(facts, [&footer[..0]])",
        "random_masks",
    ),
    Fault(
        "a sweep ignores stamps",
        "arena/lists.rs",
        ".filter(|&(id, _)| self.heap[id].stamp <= done)",
        "",
        "random_programs",
    ),
    Fault(
        "a lane is closed while a route names it",
        "pool/shards.rs",
        ".and_then(set).is_none()",
        ".and_then(set).is_some()",
        "shards::",
    ),
    Fault(
        "other shards are not emptied before a failure",
        "pool/ladder.rs",
        "for shard in pool.shards.except(own) {",
        "for shard in pool.shards.except(own).take(0) {",
        "shards::",
    ),
    Fault(
        "headroom is not taken back",
        "pool/ladder.rs",
        "self.revoke_headroom()",
        "false && self.revoke_headroom()",
        "headroom::",
    ),
    Fault(
        "an event is recorded before its ticket is closed",
        "order/timeline.rs",
        "let closed = self.open.advance();\n"
        "        let event = external::record_uncaptured(&*self.stream)?;",
        "let event = external::record_uncaptured(&*self.stream)?;\n"
        "let closed = self.open.advance();",
        "loom",
    ),
    Fault(
        "a route is cleared while a thread follows it",
        "pool/streams.rs",
        " && Arc::strong_count(t) == 2",
        "",
        "loom",
    ),
    Fault(
        "a read is closed while its kernel may still be queued",
        "order/timeline.rs",
        "&& self.stream.is_unique()",
        "",
        "transfers::",
    ),
    Fault(
        "a framework's stream lends what it has freed",
        "order/lanes.rs",
        " && !self[id].needs_barrier()",
        "",
        "framework::",
    ),
    Fault(
        "a framework's view is unmapped without a barrier",
        "pool/release.rs",
        ".chain(self.barrier.fence())",
        "",
        "framework::",
    ),
    Fault(
        "a barrier covers frees that came after it began",
        "pool/barrier.rs",
        "ticket: timeline.close_ticket()",
        "ticket: timeline.ticket()",
        "loom",
    ),
    Fault(
        "a push wakes nobody",
        "transfer/xfeed/mod.rs",
        "consumers.wake();",
        "drop(consumers);",
        "loom",
    ),
    Fault(
        "a free wakes nobody",
        "pool/shard.rs",
        "Then::Wake => {}",
        "Then::Wake => return,",
        "loom",
    ),
]


def failures(tests: str) -> list[str]:
    """The tests that fail. A build that fails proves nothing, and ends the run."""
    is_loom = tests == "loom"
    settings = {"RUSTFLAGS": "--cfg loom" if is_loom else "", "RUST_BACKTRACE": "0"}
    settings["CARGO_TARGET_DIR"] = str(BUILDS / ("loom" if is_loom else "suite"))
    target = ["loom"] if is_loom else ["suite", tests]
    command = ["cargo", "test", "-p", "tightfit-conformance", "--test", *target]
    subprocess.run(
        [*command, "--quiet", "--no-run"], cwd=COPY, env=os.environ | settings, check=True
    )
    done = subprocess.run(
        command, cwd=COPY, env=os.environ | settings, capture_output=True, text=True, check=False
    )
    named = re.findall(r"^test (\S+) \.\.\. FAILED", done.stdout, re.MULTILINE)
    return named or (["an abort"] if done.returncode else [])


def main() -> None:
    known = {fault.name: fault for fault in FAULTS}
    if unknown := [name for name in sys.argv[1:] if name not in known]:
        sys.exit(f"there is no fault {unknown[0]!r}: choose from {list(known)}")
    faults = [known[name] for name in sys.argv[1:] or known]
    for fault in faults:
        if (ROOT / "core/src" / fault.file).read_text().count(fault.right) != 1:
            sys.exit(f"{fault.file} no longer has one place for: {fault.name}")
    shutil.rmtree(COPY, ignore_errors=True)
    # With new times on the files, or cargo would keep the last fault of the run before.
    ignore = shutil.ignore_patterns("target", ".*")
    shutil.copytree(ROOT, COPY, ignore=ignore, copy_function=shutil.copy)
    if broken := [name for tests in {f.tests for f in faults} for name in failures(tests)]:
        sys.exit(f"these fail with no fault: {', '.join(broken)}")
    missed = []
    for fault in faults:
        path = COPY / "core/src" / fault.file
        source = path.read_text()
        path.write_text(source.replace(fault.right, fault.wrong))
        caught = failures(fault.tests)
        path.write_text(source)
        print(f"{fault.name}: {', '.join(caught) or 'NOT CAUGHT'}", flush=True)
        missed += [] if caught else [fault]
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
