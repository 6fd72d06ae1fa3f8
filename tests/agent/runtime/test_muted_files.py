import csv

from safelaunch.agent.runtime.muted_files import muted


def test_lines_go_nowhere_for_a_while(tmp_path):
    paths = [tmp_path / name for name in ("open", "table", "appended")]
    with open(paths[0], "w") as plain, open(paths[1], "w") as behind:
        table = csv.DictWriter(behind, ["word"], lineterminator="\n")

        def write(word):
            print(word, file=plain)
            table.writerow({"word": word})
            with open(paths[2], "a") as file:
                print(word, file=file)

        write("before")
        with muted([plain, table, 3]):
            write("trial")
        write("after")
    assert {path.read_text() for path in paths} == {"before\nafter\n"}


def test_a_log_that_is_opened_in_a_trial_works_after_it(tmp_path):
    with muted([]):
        log = (tmp_path / "log").open("a")
        log.write("trial")
        assert not (tmp_path / "log").exists()
    with log:
        log.write("after")
    assert (tmp_path / "log").read_text() == "after"
