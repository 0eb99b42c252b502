"""Settings that are valid, but may not do what the operator hopes."""

from collections.abc import Iterator
from urllib.parse import urlsplit

from llmflow.core.config.problems import Problem, suggestion
from llmflow.core.config.schema import Config, Model


def warnings(config: Config) -> Iterator[Problem]:
    if config.store.kind == "memory":
        yield config.store.source.problem("kind", "warning: keys and usage are lost when the process ends")
    if config.public_url and (path := urlsplit(config.public_url).path):
        yield config.source.problem(
            "public_url",
            f"warning: public_url ends in {path}, but the console and single sign-on link to /console and "
            "/admin at the root of the host; give the gateway its own host name, or proxy those too",
        )
    if (smtp := config.alerts.smtp) and not (config.public_url or config.sso_blocks):
        yield smtp.source.problem(
            "server", "warning: set public_url, or links in mail name the listen address"
        )
    for model in config.models.values():
        yield from _model_warnings(model, config)
    yield from _team_warnings(config)
    yield from _provider_warnings(config)


def _model_warnings(model: Model, config: Config) -> Iterator[Problem]:
    if model.engine in ("llamacpp", "whispercpp"):
        return
    for upstream in model.upstreams.values():
        if config.max_active(upstream.base_url) is None:
            yield upstream.source.problem(
                "max_active",
                f'warning: upstream "{upstream.name}" has no max_active; set it to vLLM\'s --max-num-seqs '
                "so that requests wait in the fair queue and not inside vLLM",
            )


def _provider_warnings(config: Config) -> Iterator[Problem]:
    for org in config.orgs.values():
        if any(org.provider_sections()) and not org.domains:
            message = "no address from its provider is believed, and the sign-in page finds it by none"
            yield org.source.problem("domains", f'warning: org "{org.name}" has no domains, so {message}')


def _team_warnings(config: Config) -> Iterator[Problem]:
    """A team may have been made through the API, so only a name that looks mistyped gets a warning."""
    teams = [*config.teams, *(team.renamed_from for team in config.teams.values() if team.renamed_from)]
    for section in config.walk():
        if not (team := getattr(section, "team", None)) or team in teams:
            continue
        if hint := "; that is an organisation" if team in config.orgs else suggestion(team, teams):
            yield section.source.problem("team", f'warning: this file declares no team "{team}"{hint}')
