"""A file gives the tree that it describes, or a refusal that names the cause."""

import pytest

from tests.tree_tasks.test_hierarchies import tasks_in
from tree_tasks import InputError, read_tasks, task_from_record

ROWS = "1,,shop\n2,1,tools\n3,1,toys\n4,2,saw\n"
TABLE = f"id,parent,name\n{ROWS}"


@pytest.mark.parametrize(
    "text",
    [
        ",id,parent_id,name\n0,1,,shop\n1,2,1.0,tools\n2,3,1.0,toys\n3,4,2.0,saw\n",
        f"Unique ID,Parent ID,Name\n{ROWS}",
        f"Unique ID,Parent,Name\n{ROWS}",
        f"code,parent,name\n{ROWS}",
        f"child,parent,label\n{ROWS}",
        "id,parent_id,title,depth\n1,,shop,1\n2,1,tools,2\n3,1,toys,2\n4,2,saw,3\n",
        "id,name,parent\n1,shop,\n2,tools,shop\n3,toys,shop\n4,saw,tools\n",
        "id,sku,parent,category_name\n1,A,,shop\n2,B,A,tools\n3,C,A,toys\n4,D,B,saw\n",
        "parent,child,label\nshop,tools,has\nshop,toys,has\ntools,saw,is\n",
        f"category_id,parent_id,name\n{ROWS}",
        f"Our categories (2026),,\n\n{TABLE}",
        f"sep=;\n{TABLE.replace(',', ';')}",
        f"{TABLE}4,2,saw\n",
        'id,parent,name,remark\n1,,shop,"two\nlines, long"\n2,1,tools,\n3,1,toys,\n4,2,saw,\n',
        "name,parent\nsaw,tools\ntools,shop\ntoys,shop\n",
    ],
)
def test_tables_that_give_their_tree(tmp_path, text):
    task = tasks_in(tmp_path, text, "tree.csv")[0]
    assert (task.names, task.parents) == (("shop", "tools", "toys", "saw"), (-1, 0, 0, 1))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TABLE.replace("1,,", "1,0,"), "line 2: the parent '0' has no row"),
        ("name,parent\nshop,NULL\ntools,shop\n", "line 2: the parent 'NULL' has no row"),
        (TABLE.replace("4,2,", "4,22,"), "line 5: the parent '22' has no row"),
        (f"id,parent,category\n{ROWS}", 'columns id, category names the nodes; call that one "name"'),
        ("id,parent,name_en,name_de\n1,,shop,Laden\n2,1,saw,Säge\n", "columns nameen, namede names"),
        ("id,code,parent,name\n1,2,,a\n2,1,2,b\n3,3,1,c\n", "columns id, code holds the parents' ids"),
        (f"{TABLE}Total,,4\n", "line 6 looks like a total"),
        ("parent,child\na,b\nTotal,1\n", "line 3: the parent 'Total'"),
        (f"{TABLE}4,2,drill\n", "line 6: the id '4' is also that of line 5"),
        (TABLE.replace("tools", '"tools'), "line 3: unexpected end of data"),
        (
            TABLE.replace("tools", '"tools').replace("saw", 'saw"'),
            "line 3: a node's name must be",
        ),
    ],
)
def test_tables_that_would_give_another(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        tasks_in(tmp_path, text, "tree.csv")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Animals\n  Birds\n    Owl\n  Fish\n", "indented outline"),
        ("Animals\n\tBirds\n\tFish\n", "is no path"),
        ("- Birds\n- Fish\n", "an outline"),
        ("animal bird\nanimal fish\nbird owl\n", "a table"),
        ("animal,bird\nanimal,fish\n", "a table"),
        ("animal -> bird\nanimal -> fish\n", "an edge"),
        ("Animals\nAnimals > Birds\nAnimals > Fish\n", "trails"),
        ("(\n(Owl:0.1,Wren:0.2)Birds:0.3,\nCarp:0.4\n)Animals;\n", "Newick"),
        ("<tree>\n<a>x</a>\n</tree>\n", "markup"),
        ("src:\na.py\nlib\n\nsrc/lib:\nb.py\n", "line 1: this is no path, but a heading"),
        ("src\nsrc/a.py\nsrc/b.py\n\n0 directories, 2 files\n", "line 5: this is no path, but a summary"),
        ("FullName\n--------\nC:\\site\\a\nC:\\site\\b\nC:\\site\\c\n", "line 1: this is no path"),
        ("./a\n./b\nfind: './c': Permission denied\n", "line 3: this is no path, but a command"),
    ],
)
def test_text_that_is_no_list_of_paths(tmp_path, text, cause):
    with pytest.raises(InputError, match=f"{cause}.*one whole path a line"):
        tasks_in(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("./a\n./units/mnt\\x2dold.mount\n", (".", "a", "units", "mnt\\x2dold.mount")),
        ('a\n"Icon\\r"\n', (".", "Icon", "a")),
        ('a/b\n"a/say \\"hi\\""\n', ("a", "b", 'say "hi"')),
        ('"C:\\temp\\new"\n"C:\\temp\\bin"\n', ("temp", "bin", "new")),
        ("src\\a.py\nsrc\\b.py\n", ("src", "a.py", "b.py")),
        ("Chapter 1\nChapter 2\n", (".", "Chapter 1", "Chapter 2")),
    ],
)
def test_a_backslash_parts_folders_only_where_no_slash_does(tmp_path, text, names):
    assert tasks_in(tmp_path, text)[0].names == names


@pytest.mark.parametrize("goal", ["csv.py", "lib/csv.py", "./lib/csv.py", "top/lib/csv.py"])
def test_a_goal_is_a_name_or_a_path(goal):
    tree = {"name": "top", "children": [{"name": "a"}, {"name": "lib", "children": [{"name": "csv.py"}]}]}
    assert task_from_record({"tree": tree, "goal": goal}).goal == 3


def test_names_may_be_numbers(tmp_path):
    table = "id,parent,name,owner_id\n1,,2026,1\n2,1,11,1\n3,1,12,1\n"
    assert tasks_in(tmp_path, table, "tree.csv")[0].names == ("2026", "11", "12")


def test_a_total_whose_sum_happens_to_be_an_id_is_no_node(tmp_path):
    (tmp_path / "tree.csv").write_text("id,parent,name\n1,,animal\n2,1,bird\n3,1,fish\n4,2,owl\nTotal,4,\n")
    with pytest.raises(InputError, match="line 6 looks like a total"):
        next(read_tasks(tmp_path / "tree.csv"))
