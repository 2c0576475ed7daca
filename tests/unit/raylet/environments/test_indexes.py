"""Tests what uv is told of package indexes, and that secrets are masked in its log."""

from roost.protocol import Packages
from roost_raylet.environments.builds import without_secrets
from roost_raylet.processes.indexes import uv_settings, with_options_lifted


def test_an_address_stays_off_the_command_line():
    given = ("-i", "https://me:pw@a.invalid", "--no-deps", "--extra-index-url=https://b.invalid")
    assert uv_settings(Packages("uv", (), given), {}) == (
        ["--no-deps"],
        {"UV_INDEX_URL": "https://me:pw@a.invalid", "UV_EXTRA_INDEX_URL": "https://b.invalid"},
    )


def test_pips_own_settings_count_unless_uv_has_its_own(tmp_path):
    file = tmp_path / "pip.conf"
    file.write_text(f"[global]\nindex_url = https://a.invalid\nfind-links = /absent {tmp_path}")
    variables = {"PIP_CONFIG_FILE": str(file), "PIP_NO_INDEX": "yes"}
    options, settings = uv_settings(Packages("pip"), variables)
    assert options == ["--no-index"]
    assert settings["UV_INDEX_URL"] == "https://a.invalid"
    assert settings["UV_FIND_LINKS"] == str(tmp_path)
    _, settings = uv_settings(Packages("pip"), variables | {"UV_INDEX_URL": "https://b.invalid"})
    assert settings["UV_INDEX_URL"] == "https://b.invalid"


def test_an_index_among_the_requirements_beats_the_nodes():
    given = Packages("pip", ("--index-url https://${HOST}/simple", "one", "--prefer-binary"))
    variables = {"HOST": "a.invalid", "PIP_INDEX_URL": "https://b.invalid"}
    lifted = with_options_lifted(given, variables)
    assert lifted.requirements == ("one", "--prefer-binary")
    assert uv_settings(lifted, variables)[1]["UV_INDEX_URL"] == "https://a.invalid/simple"


def test_secrets_are_hidden_in_a_log():
    line = "git+https://me:p@ss@a.invalid/x@v1 `https://b.invalid/y?sig=abc` opensesame plain"
    assert without_secrets(line, {"HF_TOKEN": "opensesame", "MODE": "plain"}) == (
        "git+https://****@a.invalid/x@v1 `https://b.invalid/y?****` **** plain"
    )
