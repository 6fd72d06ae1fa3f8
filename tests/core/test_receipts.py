import os

from safelaunch.core import receipts
from safelaunch.core.folder import RunFolder
from safelaunch.core.receipts import Receipt


def save(folder, path, step, ranks, *, ours=True, loop="s.0", written=1, **notes):
    path.mkdir(parents=True)
    for rank in ranks:
        (path / f"shard-{rank}").write_text("weights")
        os.utime(path / f"shard-{rank}", (written, written))
        receipts.sign(folder, Receipt(loop, 1, step, str(path), ours, rank, 2, receipts.listing(path), notes))


def test_the_newest_checkpoint_that_all_ranks_signed_and_nothing_changed(tmp_path):
    folder = RunFolder(tmp_path / "run")
    for step, ranks in ((1, (0, 1)), (2, (0, 1)), (3, (0, 1)), (4, (0,))):
        save(folder, tmp_path / str(step), step, ranks)
    assert receipts.newest_whole(folder, "s").step == 3
    (tmp_path / "3" / "shard-1").write_text("torn")
    (tmp_path / "2" / "shard-0").unlink()
    assert receipts.newest_whole(folder, "s").step == 1
    assert receipts.newest_whole(folder, "other") is None


def test_only_our_own_are_deleted(tmp_path):
    folder, store = RunFolder(tmp_path / "run"), tmp_path / "out.safelaunch" / "run"
    save(folder, store / "1", 1, (0, 1))
    save(folder, tmp_path / "out" / "checkpoint-2", 2, (0, 1), ours=False)
    receipts.register_store(folder, store)
    receipts.withdraw(folder, receipts.newest_whole(folder, "s"))
    receipts.discard(folder)
    assert sorted(path.name for path in tmp_path.glob("out*/*")) == ["checkpoint-2"]


def test_among_several_loops_and_stages(tmp_path):
    folder = RunFolder(tmp_path / "run")
    for written, (loop, step) in enumerate([("s.0009", 50), ("s.0010", 7), ("a.0000", 3)]):
        save(folder, tmp_path / loop, step, (0, 1), loop=loop, written=written)
    assert [receipts.newest_whole(folder, stage).step for stage in ("s", None)] == [7, 3]
    (folder.receipts / "s.0011").mkdir()  # it has begun, and saved nothing
    assert receipts.newest_whole(folder, "s") is None


def test_a_tentative_checkpoint_does_not_replace_the_last_certain_one(tmp_path):
    folder, store, kept = RunFolder(tmp_path / "run"), tmp_path / "store", []
    for index, (step, is_tentative) in enumerate([(1, False), (2, False), (2, True), (3, True), (4, False)]):
        save(folder, store / f"s.0-{index}-{step}", step, (0, 1), is_tentative=is_tentative)
        receipts.prune(folder, "s.0", store)
        kept.append([(group[0].step, group[0].is_tentative) for group in receipts.signed(folder)])
        assert len(list(store.iterdir())) == len(kept[-1])
    assert kept[2:] == [[(2, True), (2, False)], [(3, True), (2, False)], [(4, False)]]
