import re

import pandas as pd
import pytest

import hybrid_jax


@pytest.mark.thorough
def test_trained_models_answer_alone_and_with_the_tool(command, tmp_path):
    """In so few steps a model learns to relay the tool's result, and not to follow 8 moves."""
    config = hybrid_jax.load_config("horizon")
    changes = {"tasks": ("automaton_direct", "automaton_tool"), "models": "transformer"}
    changes |= {"tasks.curriculum": 8, "tasks.test_difficulties": (1, 4, 8), "train.steps": 200}
    for path, value in (changes | {"seeds": 0, "learning_rates": 1e-2}).items():
        config = config.override(path, value)
    assert hybrid_jax.run_sweep(config, tmp_path) == 0
    code, output, _ = command("horizon", f"--workdir={tmp_path}")
    assert code == 0
    accuracy = pd.read_csv(tmp_path / "horizon.csv").groupby(["arm", "depth"]).right.mean()
    assert (accuracy["tool"] == 1).all()
    assert accuracy["direct", 8] < 0.5
    assert "| automaton_tool, transformer | not reached | not reached |" in output
    last = re.findall(r"\| automaton_direct, transformer \| (.*) \|", output)[-1]
    horizon, alone, by_rule, tool, share = map(float, last.split(" | "))
    direct = accuracy["direct"]
    assert by_rule == pytest.approx(direct.mask(direct.index > horizon, 1).mean(), abs=0.006)
    assert alone < by_rule <= tool
    assert share > 0
    with pytest.raises(hybrid_jax.ConfigError, match="Choose one: task='automaton_direct'"):
        hybrid_jax.load_pretrained(tmp_path)
