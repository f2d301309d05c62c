import pytest

from prmbook import paths
from prmbook.errors import PrmbookError
from prmbook.runner.study_loader import load_study, resolve_arm


def load_study_text(tmp_path, text, *overrides):
    (tmp_path / "mine.yaml").write_bytes(text.encode())
    return load_study(str(tmp_path / "mine.yaml"), overrides)


@pytest.mark.parametrize("path", sorted(paths.PARAMS.glob("*.yaml")), ids=lambda path: path.stem)
def test_bundled_studies_are_valid(path):
    assert load_study(path.stem).name == path.stem


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data: {per_subst: 5}", "data: unknown key 'per_subst'. Did you mean 'per_subset'"),
        ("grader: {precision: nf8}", "Did you mean 'nf4'"),
        ("grader: {contract: pathfindr}", "Did you mean 'pathfinder'"),
        ("arms: {A: {precision: bf16}}", "Put it under the arm's `grader`"),
        ("arms: {A: {seed: 1}}", "All arms share that setting"),
        ("arms: {A: {grader: {contract: skywork, instruction: x}}}", "skywork has no instruction"),
        ("grader: {contract: trl, separator: '\\n'}", "holds a backslash"),
        ("arms: {A: {encoder: bm25}}", "an encoder and no references"),
        ("arms: {A: {}, B: {group: A}}", "both an arm and a group"),
        ("arms: {A: {group: g}, B: {group: g}}\nbaseline: A", "Name the group"),
        ("data: {encoding: excel}", "unknown encoding 'excel'"),
        ("data: {columns: {answr: a}}", "Did you mean 'answer'"),
        ("data: {columns: {label: [a, b]}}", "Only `problem` can join"),
        ("name:\xa0mine\nseed: 1", "no-break space"),
        ("baseline: Z", "baseline: no arm 'Z'"),
        ("threshold: 50", "threshold: Input should be less than or equal to 1"),
        ("threshold: 0.3\nbest_of_n: {}", "does nothing beside"),
        ("rule: typng", "Did you mean 'typing'"),
        ("arms: {B: {references: retrieved}}", "needs a `pool`"),
        ("arms: {../up: {}}", "a name has"),
        ("arms: {a: {}, A: {}}", "letter case"),
        ("arms:\n  A: {}\n  A: {}", "line 3: the key 'A' is repeated"),
        ("contrasts: [[A, Z]]", "no arm 'Z'"),
        ("data: {per_subset: 0}", "greater than or equal to 1"),
        ("grader: {contract: trl}\npool: {source: generated}\narms: {B: {references: random}}", "takes none"),
        (
            "a: &a [x, x]\n"
            + "".join(
                f"a{depth}: &a{depth} {{p: *a{depth - 1 or ''}, q: *a{depth - 1 or ''}}}\n" for depth in range(1, 40)
            ),
            "too large",
        ),
        ("arms: {A: {<<: [x]}}", "line 1: `<<` takes a mapping or a list of mappings"),
        ("[" * 5000, "not valid YAML"),
    ],
    ids=lambda text: text[:30],
)
def test_invalid_study_error_names_its_cause(tmp_path, text, message):
    with pytest.raises(PrmbookError, match=message):
        load_study_text(tmp_path, text)


def test_scalars_are_converted_to_field_types(tmp_path):
    study = load_study_text(
        tmp_path, "\ufeffname: 2024\r\nall_steps: yes\r\nretrieval: {guard: 9e-1}\r\narms: {no: , 1: {}}"
    )
    assert (study.name, study.all_steps, study.retrieval.guard, list(study.arms)) == (
        "2024",
        True,
        0.9,
        ["no", "1"],
    )


def test_utf_16_study_file_is_read_and_cp1252_is_rejected(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("name: café noir", encoding="utf-16")
    assert load_study(str(path)).name == "café noir"
    path.write_text("name: café noir", encoding="cp1252")
    with pytest.raises(PrmbookError, match="not UTF-8"):
        load_study(str(path))


def test_paths_are_relative_to_study_file_and_overrides_to_working_directory(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    text = "data: {source: sets/a.jsonl, per_subset: 5}\ngrader: {model: org/name}"
    study = load_study_text(tmp_path, text, "pool.source=b.jsonl", "data.per_subset=null")
    assert (study.data.source, study.pool.source) == (str(tmp_path / "sets/a.jsonl"), str(tmp_path / "here/b.jsonl"))
    assert (study.grader.model, study.data.per_subset) == ("org/name", None)


def test_arm_inherits_shared_retrieval_settings(tmp_path):
    study = load_study_text(tmp_path, "retrieval: {count: 3}\narms: {A: &a {guard: 0.8}, B: *a}", "arms.B.count=4")
    assert [(selection.count, selection.guard) for selection in map(study.get_selection, study.arms.values())] == [
        (3, 0.8),
        (4, 0.8),
    ]


def test_arm_overrides_only_keys_that_it_sets(tmp_path):
    text = "grader: {model: a/b, precision: bf16}\narms: {model: , v1.5: {grader: {adapter: lora}}}"
    study = load_study_text(tmp_path, text, "arms.v1.5.grader.precision=fp32", "threshold=0.3", "threshold.tune_on=x")
    plain, tuned = map(study.get_grader, study.arms)
    assert (plain.model, plain.precision, plain.adapter) == ("a/b", "bf16", None)
    assert (tuned.model, tuned.precision, tuned.adapter) == ("a/b", "fp32", str(tmp_path / "lora"))
    assert study.threshold.tune_on == "x"


@pytest.mark.parametrize(
    ("text", "separator"),
    [
        ("grader: {model: HuggingFaceH4/Qwen2.5-Math-7B-Instruct-PRM-0.2}", r"\n\n"),
        ("grader: {model: a/b, contract: trl}", "\n"),
        ('grader: {model: a/b, contract: trl, separator: " ;"}', " ;"),
        ("grader: {model: RLHFlow/Llama3.1-8B-PRM-Deepseek-Data}", "\n\n"),
        ("grader: {model: RLHFlow/Llama3.1-8B-PRM-Deepseek-Data}\nbest_of_n: {}", " "),
        ("grader: {model: RLHFlow/Llama3.1-8B-ORM-Mistral-Data}", " "),
    ],
)
def test_default_separator_matches_published_evaluation(tmp_path, text, separator):
    assert resolve_arm(load_study_text(tmp_path, text), "A").grader.separator == separator


def test_merge_key_accepts_list_and_earlier_mapping_wins(tmp_path):
    text = "arms: {A: &a {count: 3, guard: 0.7}, B: &b {count: 4, questions: 5}, C: {<<: [*a, *b], guard: 0.9}}"
    merged = load_study_text(tmp_path, text).arms["C"]
    assert (merged.count, merged.questions, merged.guard) == (3, 5, 0.9)


def test_override_keeps_dots_in_user_defined_names(tmp_path):
    text = "search: {policies: [{model: a/b}], budgets: [9], sizes: {model: 1}}\nshards: {count: 2}"
    overrides = ["search.sizes.Qwen2.5-7B=7", "search.sizes.adapter=2", "shards.sbatch.a.b=c", "data.columns.a.b=null"]
    study = load_study_text(tmp_path, text, *overrides)
    assert study.search.sizes == {"model": 1, "Qwen2.5-7B": 7, "adapter": 2}
    assert (study.shards.sbatch, study.data.columns) == ({"a.b": "c"}, {"a.b": None})
    arms = load_study_text(tmp_path, "arms: {a.count.2: {}}", "arms.a.count.2.count=3", "arms.v1.5={count: 4}").arms
    assert {name: arm.count for name, arm in arms.items()} == {"a.count.2": 3, "v1.5": 4}
    with pytest.raises(PrmbookError, match="Did you mean 'grader'"):
        load_study_text(tmp_path, "arms: {A: {}}", "arms.A.gradr={model: a/b}")


@pytest.mark.parametrize(
    "path", ["/a/run--out/b.csv", "/a/--out.csv", "/a --out b/c--set d=e", "/my output directory/b"]
)
def test_notebook_error_message_keeps_paths_unchanged(path):
    (message,) = PrmbookError(f"{path} is missing. Run it with --out.")._render_traceback_()
    assert message == f"{path} is missing. Run it with `out`."


def test_separator_with_backslash_requires_double_quotes(tmp_path):
    path = tmp_path / "study.yaml"
    path.write_text(r'grader: {contract: trl, separator: "\\n\\n"}', encoding="utf-8")
    assert load_study(str(path)).grader.separator == r"\n\n"
    assert load_study(str(path), [r'grader.separator="\n"']).grader.separator == "\n"
    with pytest.raises(PrmbookError, match="holds a backslash"):
        load_study(str(path), [r"grader.separator=\n"])
