import pytest

from markprobe_api.errors import UsageError
from markprobe_api.settings import load_settings

SETTINGS_TOML = """# Café bot
token = "from-file"

[targets.bot]
model = "openai/m"
prompt_template = "Réponds en français — merci : {prompt}"
ca_bundle = "certs/ca.pem"
"""


@pytest.fixture
def settings_path(tmp_path):
    return tmp_path / "markprobe.toml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_settings_are_independent_of_encoding_and_line_endings(settings_path, encoding, newline):
    settings_path.write_text(SETTINGS_TOML, encoding, newline=newline)
    target_settings = load_settings(settings_path).targets["bot"]
    assert target_settings.prompt_template == "Réponds en français — merci : {prompt}"
    assert target_settings.ca_bundle == settings_path.parent / "certs/ca.pem"


def test_default_file_is_loaded_and_environment_overrides_it(settings_path, monkeypatch):
    settings_path.write_text(SETTINGS_TOML)
    monkeypatch.chdir(settings_path.parent)
    assert load_settings().token.get_secret_value() == "from-file"
    (empty_settings_path := settings_path.with_name("empty.toml")).write_text("")
    monkeypatch.setenv("MARKPROBE_CONFIG", str(empty_settings_path))
    monkeypatch.setenv("MARKPROBE_TOKEN", "from-env")
    assert load_settings().targets == {}
    assert load_settings(settings_path).token.get_secret_value() == "from-env"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[targets.a]\nmodel = "x/y"\nbase-url = "hidden"', "no setting named targets.a.base-url"),
        ('[targets.a]\nmodel = "x/y"\nheaders = "hidden"', "targets.a.headers is invalid"),
        ("[targets.a]\n", "targets.a.model is invalid: field required"),
        ('tokn = "hidden"', "no setting named tokn"),
        ('_env_file = "hidden"', "no setting named _env_file"),
        ("\ntoken = hidden", "not valid TOML.*line 2"),
    ],
)
def test_error_contains_the_setting_name_without_its_value(settings_path, text, message):
    settings_path.write_text(text)
    with pytest.raises(UsageError, match=message) as error_info:
        load_settings(settings_path)
    assert "hidden" not in str(error_info.value)


def test_missing_explicit_settings_file_is_a_usage_error(settings_path):
    with pytest.raises(UsageError, match="Cannot read"):
        load_settings(settings_path)
