"""A task from a user's file."""

import collections
import itertools
import json

import numpy as np
import pandas as pd
import pytest
from etils import epath
from hypothesis import given
from hypothesis import strategies as st

from hybrid_jax import ConfigError, tasks
from hybrid_jax.tasks import corpus, tables
from hybrid_jax.training import data
from hybrid_jax.training.data import Split

WORDS = [list(x) for n in (2, 3, 4) for x in itertools.product(["a", "é", "7"], repeat=n)]
PAIRS = [(" ".join(x), " ".join(x[::-1])) for x in WORDS]
CSV = "input,target\n" + "".join(f"{x},{y}\n" for x, y in PAIRS)
COUNTS = "input,target\n" + "".join(f"{' '.join(x)},{len(x)}\n" for x in WORDS)
LISTS = pd.DataFrame({"input": WORDS, "target": [x[::-1] for x in WORDS]})
LINES = LISTS.to_json(orient="records", lines=True)


@pytest.fixture
def load(tmp_path):
    def load(content, name="rows.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tasks.FileTask(path=tmp_path / name, **options).prepared()

    return load


def shown(task, split, step=0, size=200, seed=0, longest=99):
    """The inputs and labels of a batch's rows, as they are rendered."""
    tokens, labels, _ = data.examples(task, seed, split, step, longest, size)
    texts = (task.render(x, y) for x, y in zip(tokens, labels, strict=True) if (y >= 0).any())
    return [tuple(" ".join(line.split()[1:]) for line in text.splitlines()) for text in texts]


def whole(task):
    ends = {x: (task.test_difficulties if x == Split.TEST else task.curriculum)[-1] for x in Split}
    return {x: shown(task, x, size=task.extent(x, n).examples, longest=n) for x, n in ends.items()}


def test_every_row_is_in_one_split_with_its_answer_after_it(load):
    splits = whole(load(CSV))
    assert [len(rows) for rows in splits.values()] == [93, 12, 12]
    expected = [(f"{x} <answer> {y}", ". " * len(x.split()) + f"{y} <end>") for x, y in PAIRS]
    assert sorted(itertools.chain(*splits.values())) == sorted(expected)


def test_equal_inputs_stay_in_one_split(load):
    splits = whole(load(CSV + "".join(f"{x},a\n" for x, _ in PAIRS)))
    inputs = [{row.split("<")[0] for row, _ in rows} for rows in splits.values()]
    assert sum(map(len, inputs)) == len(set.union(*inputs)) == len(PAIRS)


def test_training_goes_through_shuffled_epochs(load):
    task = load(CSV)
    rows = [row for step in range(5) for row in shown(task, Split.TRAIN, step, size=40)]
    first, second = rows[:93], rows[93:186]
    assert len(set(first)) == 93
    assert first != second
    assert set(first) == set(second)
    assert shown(task, Split.TRAIN, size=40, seed=1) != rows[:40]


SAVED = {
    "excel.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "old_mac.csv": CSV.replace("\n", "\r").rstrip(),
    "semicolons.CSV": "sep=;\n" + CSV.replace(",", ";"),
    "tabs.tsv": CSV.replace(",", "\t"),
    "titled.csv": "My rows,\n,\n" + CSV.replace("input,target", " Input , TARGET") + ",\n\n",
    "spaced.csv": CSV.replace(",", ', "').replace("\n", '" \n').replace("a 7", "a\u00a0 7"),
    "trailing.csv": CSV.replace("\n", ",,\n"),
    "joined.csv": CSV.replace("\na a a,", "\n\ufeffinput,target\na a a,"),
    "decomposed.csv": CSV.replace("é", "e\u0301", 40),
    "reordered.csv": pd.DataFrame(PAIRS[::-1], columns=["input", "target"]).iloc[:, ::-1].to_csv(),
    "lists.csv": LISTS.to_csv(),
    "arrays.csv": LISTS.map(np.array).to_csv(index=False),
    "lists.jsonl": LINES,
    "numbers.json": "\n" + LINES.replace('"7"', "7.0", 9).replace('"7"', "7").replace("\n", "\r\n"),
    "text.jsonl": "\n".join(json.dumps({"id": 1, "Target": y, "input": x}) for x, y in PAIRS),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_is_the_same_task(load, name):
    assert load(SAVED[name], name).definition() == load(CSV).definition()


def test_a_whole_number_is_one_token_however_it_is_written(load):
    written = COUNTS.replace(",3\n", ",3.0\n", 5).replace(",4\n", ",4.00E+00\n", 5)
    assert load(written.replace(",2\n", ",２\n", 1)).definition() == load(COUNTS).definition()


def test_a_changed_row_is_another_task(load):
    assert load(CSV.replace("7 7 7 7,7", "7 7 7 7,a")).definition() != load(CSV).definition()


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CSV + "a a,\n", {}, "line 119: cannot read 'target': it is empty"),
        (CSV + "Total\n", {}, "line 119: 1 cells under a header of 2"),
        (CSV + "a, a,a\n", {}, "line 119: 3 cells .* needs quotes"),
        (CSV + '"a\na",a\n"a a,a\na a,a\n', {}, "line 121: not valid CSV"),
        (CSV + "a a,#DIV/0!\n", {}, "line 119: .* spreadsheet error"),
        (COUNTS + "a a,NaN\n", {}, "line 119: .* column of numbers"),
        (COUNTS + "Total,423\n", {}, "line 119: this is a row of totals"),
        ("a a,a\n" + CSV, {}, "line 1: a row stands above the header"),
        (
            CSV.replace("target", "label"),
            {},
            "line 1: expected one 'target' among 'input', 'label'",
        ),
        (CSV.replace("target", "target,Target"), {}, "line 1: expected one 'target'"),
        (CSV.encode("cp1252"), {}, "line 3: this is not UTF-8"),
        (CSV.encode("utf-16"), {}, "line 1: this is not UTF-8"),
        (CSV + "a a,a\n", {"targets": "tags"}, "line 119: 2 input tokens have 1 tags"),
        (CSV + "a a,_ -100\n", {"targets": "tags"}, "line 119: no position has a tag"),
        (CSV + "1.1E+15,a\n", {"unit": "characters"}, "line 119: .* spreadsheet has rounded"),
        (CSV + "a" * 70_000 + ",a\n", {"unit": "characters"}, "line 119: .* limit of 65536"),
        (SAVED["lists.csv"] + "9,[1 ... 2],[1]\n", {}, "line 119: .* NumPy has left out"),
        (SAVED["lists.csv"] + "9,[1 2,[1]\n", {}, "line 119: .* not a flat list"),
        (CSV.replace(" ", ""), {}, "single word.*unit='characters'"),
        ("input,target\n", {}, "holds no example"),
        ("", {}, "no header"),
        ("input,target\na a,b\na b,b\n", {}, "too few"),
        (CSV, {"name": "rows.xlsx"}, "must end in one of"),
        (CSV, {"test_path": "absent.csv"}, "absent.csv does not exist"),
    ],
    ids=lambda x: x if isinstance(x, str) and len(x) < 60 else "",
)
def test_a_bad_file_is_named(load, content, options, message):
    with pytest.raises(ConfigError, match=message):
        load(content, **options)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"input": "a a", "target": ', "not valid JSON"),
        ('[{"input": "a a", "target": "a"}]', "not an object"),
        ('{"input": "a a"}', "expected one 'target'"),
        ('{"input": "a a", "target": "a", "target": "b"}', "expected one 'target'"),
        ('{"input": "a a", "target": null}', "it is null"),
        ('{"input": "a a", "target": NaN}', "it holds nan"),
        ('{"input": "a a", "target": [1, null]}', "targets='tags'"),
        ('{"input": [["a"]], "target": "a"}', "it is nested"),
        ('{"input": {"a": 1}, "target": "a"}', "it is nested"),
    ],
)
def test_a_bad_json_line_is_named(load, line, message):
    with pytest.raises(ConfigError, match=rf"rows.jsonl, line 119: .*{message}"):
        load(f"{LINES}\n{line}\n{LINES}", "rows.jsonl")


def test_a_huge_file_is_refused_unread(load, monkeypatch):
    monkeypatch.setattr(tables, "MAX_BYTES", 100)
    with pytest.raises(ConfigError, match="past the limit"):
        load(b"\xff" * 101)


def test_characters_keep_leading_zeros_and_brackets(load, tmp_path):
    (tmp_path / "test.csv").write_text("x,y\n007,NA\n[],0\n")
    options = {"input_column": "X", "target_column": "y", "test_path": tmp_path / "test.csv"}
    task = load("x,y\n1,1\n10,0\n", unit="characters", **options)
    assert [row for row, _ in whole(task)[Split.TEST]] == ["[ ] <answer> 0", "0 0 7 <answer> N A"]


def test_sampled_json_reads_back_as_tags(load, command):
    _, out, _ = command("sample", "--task=needle", "--difficulty=9", "--count=30", "--json")
    columns = {"input_column": "tokens", "target_column": "labels"}
    task = load(out, "rows.jsonl", targets="tags", no_label=-1, **columns)
    expected = [
        tuple(" ".join(map(str, x)).replace("-1", ".") for x in json.loads(line).values())
        for line in out.splitlines()
    ]
    assert sorted(itertools.chain(*whole(task).values())) == sorted(expected)


def test_bins_and_stages_cover_every_length(load, tmp_path):
    task = load(CSV, curriculum=3, test_difficulties=2, test_path=tmp_path / "rows.csv")
    assert (task.curriculum, task.test_difficulties) == ((3, 4), (2, 4))
    assert [task.extent(Split.TEST, n).examples for n in (2, 4)] == [9, 108]
    assert data.examples(task, 0, Split.TRAIN, 0, 3, 8).tokens.shape == (8, 7)
    with pytest.raises(ConfigError, match="No train row of file has an input of 1 to 1 tokens"):
        data.probe(load(CSV, curriculum=1))


def test_baselines(load):
    answers = load("input,target\n" + "".join(f"{x},{x.count('a') > 0}\n" for x, _ in PAIRS))
    truths = collections.Counter(labels.split()[-2] for _, labels in whole(answers)[Split.TEST])
    assert (answers.chance(4), answers.baseline(4)) == (0.5, truths["True"] / 12)

    lookup = "input,target\n" + "".join(
        f"{x},{x.upper().replace('7', '_')} \n" for x, _ in PAIRS if "a" in x
    )
    tags = load(lookup, targets="tags", per_token=True)
    assert (tags.label_count, tags.chance(4), tags.baseline(4)) == (2, 0.5, 1)


def test_a_large_file_gives_up_a_bounded_number_of_rows(load, monkeypatch):
    monkeypatch.setattr(corpus, "_MOST_HELD_OUT", 5)
    assert [len(rows) for rows in whole(load(CSV)).values()] == [107, 5, 5]


def test_one_long_row_lengthens_only_its_own_batch(load, tmp_path):
    (tmp_path / "held.csv").write_text(CSV)
    held = dict.fromkeys(("test_path", "validation_path"), tmp_path / "held.csv")
    task = load(CSV + "a " * 300 + ",a\n", **held)
    batches = [data.examples(task, 0, Split.TRAIN, step, 300, 59) for step in range(2)]
    assert sorted(batch.tokens.shape[1] for batch in batches) == [32, 302]
    assert data.probe(task).train == 302
    assert task.sample(np.random.default_rng(0), 5, 4, training=False).tokens.shape == (5, 9)


def read_pairs(path, content, unit="words", unscored=()):
    path.write_text(content)
    paths = {Split.TRAIN: epath.Path(path)}
    return corpus.read(paths, ("input", "target"), unit, unscored)[Split.TRAIN]


TEXT_CELLS = st.text('ab",\t', min_size=1, max_size=5).filter(str.strip).map("x {} y".format)


@given(st.lists(st.tuples(TEXT_CELLS, TEXT_CELLS), min_size=1, max_size=6), st.sampled_from(",\t"))
def test_file_from_pandas_reads_back(tmp_path_factory, rows, delimiter):
    content = pd.DataFrame(rows, columns=["input", "target"]).to_csv(sep=delimiter, index=False)
    pairs = read_pairs(tmp_path_factory.getbasetemp() / "rows.csv", content, "characters")
    assert [tuple(map("".join, pair)) for pair in pairs] == rows


@pytest.mark.parametrize(
    "inputs", [['" a', "b c", 'd "'], ['"a b', "b c", 'c d"'], ['"a b"', 'c 5"']]
)
def test_quotes_in_an_unquoted_tsv_are_text(tmp_path, inputs):
    pairs = read_pairs(
        tmp_path / "rows.tsv", "input\ttarget\n" + "".join(f"{x}\ty\n" for x in inputs)
    )
    assert [" ".join(pair.input) for pair in pairs] == inputs


def test_stray_quotes_in_a_csv_are_refused_and_a_multiline_cell_is_read(tmp_path):
    with pytest.raises(ConfigError, match="line 2: a quote joins the 3 rows"):
        read_pairs(tmp_path / "rows.csv", 'input,target\n" a,yes\nb c,no\nd ",yes\ne f,no\n')
    (pair,) = read_pairs(tmp_path / "rows.csv", 'input,target\n"Well, hello\nthere",yes\n')
    assert pair.input == ("Well,", "hello", "there")


@pytest.mark.parametrize(
    "tags",
    [
        [1.0, -100.0, 0.0],
        [1, None, 0],
        [1.0, float("nan"), 0.0],
        list(np.array([1, -100, 0])),
        list(np.array(["1", "_", "0"])),
        np.array([1.0, -100.0, 0.0]),
        np.array([1, -100, 0]),
    ],
    ids=str,
)
def test_unscored_tag_in_each_printed_form(tmp_path, tags):
    content = pd.DataFrame({"input": [["[", "a b", "]"]], "target": [tags]}).to_csv()
    (pair,) = read_pairs(tmp_path / "rows.csv", content, unscored=["_", "-100"])
    assert pair.input == ("[", "a b", "]")
    assert (float(pair.target[0]), float(pair.target[2])) == (1, 0)
    assert pair.target[1] in ("_", "-100")


@pytest.mark.parametrize("text", ["[ MAX 0 1 ]", "[MAX 0 1 ]", "[ 0 1 ]", "[ a , b ]", "[ [ ] ]"])
def test_words_between_brackets_keep_them(tmp_path, text):
    (pair,) = read_pairs(tmp_path / "rows.csv", f'input,target\n"{text}",1\n')
    assert pair.input == tuple(text.split())


def test_distinct_spellings_of_a_fraction_stay_distinct_across_files(load, tmp_path):
    (tmp_path / "test.csv").write_text("input,target\nc c,3.10\n")
    task = load("input,target\na a,3.1\na b,3.1\nb b,0.50\n", test_path=tmp_path / "test.csv")
    assert {"3.1", "3.10", "0.5"} <= task._data.ids.keys()


def test_leading_spaces_count_in_json_and_are_ambiguous_in_csv(tmp_path):
    table = pd.DataFrame({"input": ["ab", "  ab"], "target": "y"})
    pairs = read_pairs(
        tmp_path / "x.jsonl", table.to_json(orient="records", lines=True), "characters"
    )
    assert ["".join(pair.input) for pair in pairs] == ["ab", "  ab"]
    with pytest.raises(ConfigError, match="line 3: a cell starts with a space"):
        read_pairs(tmp_path / "x.csv", table.to_csv(), "characters")


def test_long_cell_is_read(tmp_path):
    (pair,) = read_pairs(tmp_path / "rows.csv", "input,target\n" + "word " * 30_000 + ",y\n")
    assert len(pair.input) == 30_000


@pytest.mark.parametrize(
    "name", ["Austen, Emma.txt", "(1).txt", "[a]*.txt", "budget_$5_to_$10.txt"]
)
def test_path_in_a_flag_is_text(command, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    for path, word in ((name, "first"), ("other.txt", "second")):
        (tmp_path / path).write_text(" ".join(f"{word}{n}" for n in range(999)))
    output = command("sample", "--task=text", f"--task.path={name}", "--task.test_path=")[1]
    assert "first" in output
    assert "second" not in output
    assert "second" in command("sample", "--task=text", "--task.path=other.txt,other.txt")[1]
