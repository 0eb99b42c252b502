import re

from tests.support.configuration import model, pool, write_config
from tests.support.serve import manage


async def test_check_config_warns_and_contacts_no_engine(tmp_path, engine):
    path = write_config(
        tmp_path, pool(), model(engine.url), model("http://a.example", name="b", engine="llamacpp")
    )
    done = manage("check-config", "-c", path)
    assert (done.returncode, done.stdout) == (0, f"{path}: OK (organisations: 2, pools: 1, models: 2)\n")
    assert "has no max_active" in done.stderr
    assert not (tmp_path / "data").exists()


def test_a_wrong_file_gets_lines_with_positions_and_no_traceback(tmp_path):
    path = write_config(tmp_path, "retrys = 1", 'metrics_token_file = "absent"')
    for command, lines in (("check_config", 2), ("serve", 1)):
        done = manage(command, f"--config={path}")
        assert (done.returncode, done.stdout) == (1, "")
        assert re.fullmatch(rf"({re.escape(str(path))}:\d+:\d+: .*\n){{{lines}}}", done.stderr)


def test_a_missing_file_points_to_init(tmp_path):
    done = manage("serve", cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "`init`" in done.stderr


def test_a_database_url_that_cannot_be_read_is_not_repeated(tmp_path):
    (tmp_path / "dsn").write_text("postgress//admin:hunter2@db.example/llm")
    done = manage("serve", "-c", write_config(tmp_path, 'store {\nkind = "postgres"\ndsn_file = "dsn"\n}'))
    assert done.returncode == 1
    assert "postgres://user:password@host/database" in done.stderr
    assert "hunter2" not in done.stderr


def test_a_command_names_the_migration_that_the_database_lacks(tmp_path):
    done = manage("export", "-c", write_config(tmp_path), "--from", "2026-01-01", "--to", "2026-02-01")
    assert (done.returncode, done.stdout) == (1, "")
    assert re.search(r"lacks migration \w+\.0001_initial", done.stderr)


def test_the_models_have_no_change_without_a_migration():
    done = manage("makemigrations", "--check", "--dry-run")
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_file_may_follow_its_flag_without_a_space(tmp_path):
    path = write_config(tmp_path)
    assert manage("check-config", f"-c{path}").stdout.startswith(f"{path}: OK")


def test_help_and_the_version_are_the_gateways_own_and_need_no_file(tmp_path):
    overview = manage("--help", cwd=tmp_path).stdout
    assert re.search(r"check-config +Check the configuration", overview)
    assert "startproject" not in overview
    assert re.fullmatch(r"llmflow \d+\.\d+\.\d+\n", manage("--version", cwd=tmp_path).stdout)


def test_a_misspelt_command_is_told_the_nearest(tmp_path):
    done = manage("chek-config", cwd=tmp_path)
    assert (done.returncode, "did you mean `check-config`?" in done.stderr) == (1, True)
