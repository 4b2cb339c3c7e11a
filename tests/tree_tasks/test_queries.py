"""Tasks that say what is sought: their identity, their sources, their cuts and where the query is shown."""

import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tree_tasks import (
    Episode,
    InputError,
    Outcome,
    Stream,
    TaskFamily,
    TreeSearchEnv,
    TreeToolEnvironment,
    chat_messages,
    read_tasks,
    task_from_record,
    task_record,
    write_tasks,
)
from tree_tasks.errors import InputWarning
from tree_tasks.interfaces import INTERFACES
from tree_tasks.sources.options import TaskOptions
from tree_tasks.sources.picking import Cut
from tree_tasks.sources.requested import RequestedEpisodes
from tree_tasks.text.prompts import instructions

PATHS = "app/io/csv.py\napp/io/dates.py\napp/net/http.py\napp/net/dates.py\napp/cli.py\n"
SOURCE = {
    "pkg/__init__.py": '"""Everything about time."""',
    "pkg/dates.py": """
raise SystemExit("this must never run")
def parse(text):
    '''Read a date, e.g. Monday's.  It may fail.'''
    def inner(): "Hidden."
class Calendar:
    "A year of days"
    @property
    def days(self): ...
    @days.setter
    def days(self, value): "Count the\\n days."
    def one(self): "The same."
    def two(self): "The same."
try:
    async def fetch(): "Ask a server."
except ImportError: pass
""",
    ".hidden/a.py": '"Hidden."',
    "env/pyvenv.cfg": "",
    "env/lib/a.py": '"Installed."',
    "notes/a.txt": "",
}


@pytest.fixture
def own(tmp_path):
    def write(rows, paths=PATHS):
        (tmp_path / "tree.txt").write_text(paths)
        (tmp_path / "queries.csv").write_text(rows)
        return {"tasks": tmp_path / "tree.txt", "queries": tmp_path / "queries.csv"}

    return write


def goals(tasks):
    return {task.query: "/".join(task.names[node] for node in task.path_to(task.goal)[1:]) for task in tasks}


def test_a_query_is_part_of_a_task_and_of_its_record(tmp_path):
    plain = TaskFamily(2).task(0, 0)
    asked = [task_from_record(task_record(plain) | {"query": query}) for query in ("a", "b", " a\n")]
    assert len({plain.digest, *(task.digest for task in asked)}) == 3
    assert "query" not in task_record(plain)
    write_tasks(tmp_path / "tasks.jsonl", asked)
    assert list(read_tasks(tmp_path / "tasks.jsonl")) == asked


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": "a", "goal": None}, 'needs a "goal"'),
        ({"query": 3}, "must be text"),
        ({"query": "a" * 2001}, "2,000"),
        ({"Query": "a"}, 'spell it "query"'),
    ],
)
def test_a_bad_query_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        task_from_record(task_record(TaskFamily(1).task(0, 0)) | change)


@pytest.mark.parametrize("name", INTERFACES)
def test_every_interface_shows_the_query_once(name):
    task = TaskFamily(2).task(0, 0)
    episode = Episode(task.with_goal(task.goal, "the $one, {x}"), interface=name)
    for action in (1, 0):
        episode.step(action)
    first, *later = (message["content"] for message in chat_messages(episode))
    assert ("the $one, {x}" in first, "the $one" in "".join(later)) == (True, False)


def test_a_goal_is_a_path_a_lone_name_or_an_inner_node(own):
    rows = "goal;query\nio/dates.py;a\napp/net/dates.py;b\nhttp.py;c\nnet/;d\n.\\io\\csv.py;e\n"
    files = own(rows)
    tasks = list(read_tasks(files["tasks"], queries=files["queries"]))
    assert goals(tasks) == {
        "a": "io/dates.py",
        "b": "net/dates.py",
        "c": "net/http.py",
        "d": "net",
        "e": "io/csv.py",
    }
    assert len({id(task.names) for task in tasks}) == 1
    episode = Episode(next(task for task in tasks if task.query == "d"))
    episode.step(3)
    assert (episode.outcome, chat_messages(episode)[-1]["content"]) == (Outcome.GOAL, "goal app/net")
    assert "what is sought" in instructions(episode.rules)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("b,dates.py", "line 3: several nodes .* app/io/dates.py or app/net/dates.py"),
        ("b,net/htp.py", "line 3: goal .* not in the tree; the nearest are http.py"),
        ("b,app", "line 3: .* is the root"),
        (",cli.py", "line 3: a query must be text"),
        ("b,", "line 3: .goal. must be"),
        ("one, two,cli.py", "line 3 has 3 cells"),
    ],
)
def test_a_bad_row_is_named(own, row, message):
    with pytest.raises(InputError, match=message):
        TaskOptions(**own(f"query,goal\na,cli.py\n{row}\n")).source()


def test_python_source_is_read_and_never_run(tmp_path):
    for name, text in SOURCE.items():
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(text)
    assert goals(read_tasks(tmp_path)) == {
        "Everything about time.": "pkg",
        "Read a date, e.g. Monday's.": "pkg/dates.py/parse",
        "A year of days": "pkg/dates.py/Calendar",
        "Count the days.": "pkg/dates.py/Calendar/days",
        "Ask a server.": "pkg/dates.py/fetch",
    }
    (tmp_path / "old.py").write_text("print 1")
    with pytest.warns(InputWarning, match="old.py cannot be parsed"):
        assert "old.py" in next(read_tasks(tmp_path)).names


@given(st.integers(0, 1000), st.integers(1, 4), st.integers(2, 5))
def test_a_cut_is_a_small_part_of_the_tree_that_keeps_the_way_to_the_goal(seed, levels, siblings):
    tree = TaskFamily(4, 5, "ragged").task(seed, 0)
    whole = tree.with_goal(1 + Stream(seed).below(len(tree.names) - 1), "it")
    cut = Cut(levels, siblings).around_goal(whole, Stream(seed))
    way = [whole.names[node] for node in whole.path_to(whole.goal)]
    assert [cut.names[node] for node in cut.path_to(cut.goal)] == way[-levels - 1 :]
    assert (cut.depth, cut.count(cut.goal)) == (min(levels, len(way) - 1), 0)
    for node, name in enumerate(cut.names):
        real = set(whole.child_names(whole.node_of[name]))
        assert set(cut.child_names(node)) <= real
        assert cut.count(node) in (0, min(siblings, len(real)))
    assert task_from_record(json.loads(json.dumps(task_record(cut)))) == cut


def test_training_draws_new_cuts_and_never_a_goal_of_the_test_split(own):
    paths = [f"r/d{a}/f{a}-{b}" for a in range(8) for b in range(8)]
    files = own(
        "query,goal\n" + "".join(f"{way} {path},{path}\n" for path in paths for way in "ab"), "\n".join(paths)
    )
    source = TaskOptions(**files, cut=(2, 3)).training_source(TaskFamily(2))
    drawn = [source.draw(0, index) for index in range(600)]
    trained = {task.names[task.goal] for task in drawn}
    scored = {task.names[task.goal] for task in TaskOptions(**files, split="test").source().fixed(None, 0)}
    assert len(trained) > 35 and len(scored) > 5 and not trained & scored
    assert max(Counter(task.names for task in drawn).values()) < 3


def test_the_environments_show_the_query(own):
    files = own("query,goal\n" + "".join(f"sought,{goal}\n" for goal in ("io", "net", "cli.py", "csv.py")))
    assert TreeSearchEnv(**files, cut=(1, 2)).reset(seed=0)[0].startswith('Find: "sought". open ')
    row = TreeToolEnvironment.of("files").row(next(read_tasks(files["tasks"], queries=files["queries"])))
    assert row["prompt"][-1]["content"] == 'Find: "sought". open app: cli.py, io, net'


def goal_of(files):
    (path,) = goals(read_tasks(files["tasks"], queries=files["queries"])).values()
    return path


@pytest.mark.parametrize("start", ["src/app/", "./src/main/app/", "/home/me/app/", "C:\\me\\app\\"])
def test_a_goal_may_be_copied_from_a_list_that_shares_its_leading_folders(own, start):
    paths = f"{start}cli.py\n{start}io/cli.py\n"
    assert goal_of(own(f"query,goal\na,{start}io/cli.py\n", paths)) == "io/cli.py"
    with pytest.raises(InputError, match="not in the tree"):
        goal_of(own("query,goal\na,tests/app/cli.py\n", paths))


def test_a_path_with_two_readings_is_refused_with_both(own):
    paths = "shop/conftest.py\nshop/shop/conftest.py\nshop/shop/cart.py\n"
    with pytest.raises(InputError, match=r"as in ./conftest.py or shop/shop/conftest.py\."):
        goal_of(own("query,goal\na,shop/conftest.py\n", paths))
    meant = {"./conftest.py": "conftest.py", "shop/shop/conftest.py": "shop/conftest.py", "shop": "shop"}
    assert {goal: goal_of(own(f"query,goal\na,{goal}\n", paths)) for goal in meant} == meant
    files = own("query,goal\na,./conftest.py\n", paths)
    (task,) = read_tasks(files["tasks"], queries=files["queries"])
    assert task_from_record(task_record(task)) == task


def test_a_quoted_query_may_have_two_lines_with_commas(own):
    files = own('query,goal\r\n"It fails, badly\nWhen empty, it crashes",cli.py\r\n')
    tasks = read_tasks(files["tasks"], queries=files["queries"])
    assert goals(tasks) == {"It fails, badly When empty, it crashes": "cli.py"}


@pytest.mark.parametrize("cut", [None, (1, 2)])
def test_no_shuffled_task_keeps_a_query_of_its_own_goal(own, cut):
    rows = [f"{goal} {way},{goal}\n" for goal in ("cli.py", "csv.py", "http.py", "net") for way in range(20)]
    options = TaskOptions(**own("query,goal\n" + "".join(rows)), cut=cut, shuffle_queries=True)
    tasks = list(RequestedEpisodes(options).fixed(0))
    assert [task.query.split()[0] == task.names[task.goal] for task in tasks] == [False] * 80
    with pytest.raises(InputError, match="two or more goals"):
        RequestedEpisodes(TaskOptions(**own("query,goal\na,net\nb,net\n"), shuffle_queries=True))
