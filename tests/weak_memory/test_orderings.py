"""The core's own C is right under weak memory models, and wrong without any of these orderings.

x86 and qemu both keep an order that Arm does not, so no other test would miss one.
"""

import re
import shutil

import pytest
from checker import HERE, PATIENCE, PROGRAMS, check
from support import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(PATIENCE + 60),
    pytest.mark.skipif(not all(map(shutil.which, PROGRAMS)), reason="needs GenMC and LLVM 14"),
]

CORE = ROOT / "shmreplay" / "csrc"
CHECKS = [
    f"{file.stem}.{entry}"
    for file in sorted(HERE.glob("*.c"))
    for entry in re.findall(r"^void (\w+)\(void\) \{$", file.read_text(), re.M)
]

RELEASE, ACQUIRE, FULL = (
    (f"atomic_thread_fence(memory_order_{order});", "")
    for order in ("release", "acquire", "seq_cst")
)
LOCKED = "fence_after_locked_instruction();", ""
STORE, LOAD = ("store_release", "store_relaxed"), ("load_acquire", "load_relaxed")
IN_TURN = "atomic_load", "load_acquire"
SWAP = "compare_swap", "relaxed_swap"
# The check that must fail, the file, the text after which something is weakened, and how.
WEAKENINGS = [
    ("rows.reading", "ring/claim.c", "bool ring_claim_stamp", RELEASE),
    ("rows.reading", "ring/ring.h", "bool row_unchanged", ACQUIRE),
    ("rows.reading", "ring/write.c", "void stamp_row", STORE),
    ("rows.reading", "ring/write.c", "bool replace", STORE),
    ("rows.reading", "walk/window.h", "bool walk_start", LOAD),
    ("rows.clearing", "ring/ring.h", "i64 ring_floor", IN_TURN),
    ("recovery.beside_a_reader", "ring/write.c", "void ring_finish_commit", RELEASE),
    ("queue.rival_consumers", "queue/order.h", "bool order_stands", ACQUIRE),
    ("queue.rival_producers", "queue/order.c", "bool order_append", SWAP),
    ("priorities.adding", "ring/write.c", "void ring_announce", LOCKED),
    ("priorities.adding", "ring/tree.c", "static void recompute", LOCKED),
    ("priorities.updating_beside_others", "ring/tree.c", "u64 take_bits", IN_TURN),
    ("priorities.clearing", "ring/priority.c", "for (u64 leaf = atomic_load(place)", IN_TURN),
    ("links.growing", "ring/write.c", "bool link_from", SWAP),
    ("links.growing", "walk/walk.h", "i64 successor", LOAD),
    ("links.lapping", "walk/walk.c", "bool arrive", LOAD),
    ("links.lapping", "ring/ring.h", "bool row_unchanged", ACQUIRE),
    ("removal.beside_its_writer", "ring/remove.c", "i64 leave_notice", SWAP),
    ("removal.using_its_slot_again", "ring/ring.h", "bool row_was_removed", LOAD),
    ("stores.reusing", "store/store.c", "u32 join_free", RELEASE),
    ("stores.writing", "ring/write.c", "void stamp_row", STORE),
    ("stores.auditing", "ring/stored.c", "void free_field", RELEASE),
    ("stores.freeing", "store/store.c", "u64 take_in_page", ("atomic_exchange", "atomic_store")),
    ("channel.asking_again", "channel/client.c", "void client_withdraw", RELEASE),
    ("channel.asking_again", "channel/client.c", "void client_ask", STORE),
    ("channel.taking_over", "channel/server.c", "bool server_confirm", ACQUIRE),
    ("channel.waking_the_server", "channel/client.c", "void client_ask", FULL),
    ("channel.waking_the_client", "channel/server.c", "void server_answer", LOCKED),
    ("outbox.after_a_row", "ring/ring.h", "i64 ring_id_at", ("!id_goes_with(row, *stamp)", "0")),
    ("outbox.after_a_row", "ring/ring.h", "do *stamp = load_acquire", LOAD),
    ("outbox.after_an_id_that_was_given_up", "ring/ring.h", "bool row_was_removed", LOAD),
    ("feed.new_rows", "select/follow.c", "void selection_begin", LOCKED),
    ("feed.a_full_log", "ring/changes.c", "bool changes_move_on", FULL),
]


@pytest.mark.parametrize("model", ["rc11", "imm"])
@pytest.mark.parametrize("name", CHECKS)
def test_a_protocol_holds(name, model):
    verdict = check(*name.split("."), model, CORE)
    assert "No errors were detected" in verdict
    assert int(re.search(r"complete executions explored: (\d+)", verdict)[1]) > 1


@pytest.mark.parametrize(("name", "file", "after", "weakening"), WEAKENINGS)
def test_a_protocol_fails_without_an_ordering(name, file, after, weakening, tmp_path):
    core = shutil.copytree(CORE, tmp_path / "csrc")
    before, rest = (core / file).read_text().split(after)
    assert weakening[0] in rest
    (core / file).write_text(before + after + rest.replace(*weakening, 1))
    assert "Assertion violation" in check(*name.split("."), "rc11", core)
