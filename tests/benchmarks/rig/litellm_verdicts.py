"""Run by LiteLLM's Python: asks LiteLLM's own checks which models each key of a database may use.

Its proxy reads a database only through Prisma's engines, which no package has. So the rows are read here.
"""

import asyncio
import contextlib
import json
import sys
from datetime import UTC, datetime
from pathlib import Path

import litellm
import psycopg
from litellm.proxy import _types as types
from litellm.proxy.auth import auth_checks as checks
from psycopg.rows import dict_row


def table(connection, name, *identity):
    rows = connection.execute(f'SELECT * FROM "LiteLLM_{name}"')
    stated = ({column: value for column, value in row.items() if value is not None} for row in rows)
    return {tuple(row[column] for column in identity): row for row in stated}


async def check(model, router, key, team, user, membership):
    await checks.can_key_call_model(model, None, key, router)
    if not team:
        await checks.can_user_call_model(model, router, user)
        return
    await checks.can_team_access_model(model, team, router)
    await checks.check_team_member_model_access(model, team, key, router, None, None, None, membership, True)


async def main(url, config_path, result_path):
    config = json.loads(Path(config_path).read_text())
    router = litellm.Router(config["model_list"], **config["router_settings"])
    with psycopg.connect(url, row_factory=dict_row) as connection:
        keys, teams = (
            table(connection, "VerificationToken", "token"),
            table(connection, "TeamTable", "team_id"),
        )
        users, budgets = (
            table(connection, "UserTable", "user_id"),
            table(connection, "BudgetTable", "budget_id"),
        )
        members = table(connection, "TeamMembership", "team_id", "user_id")
    teams = {id_: types.LiteLLM_TeamTable(**row) for (id_,), row in teams.items()}
    verdicts = {}
    for (token,), row in keys.items():
        team, user = teams.get(row.get("team_id")), types.LiteLLM_UserTable(**users[row["user_id"],])
        key = types.UserAPIKeyAuth(**row, team_models=team.models if team else [])
        member = members.get((key.team_id, key.user_id))
        membership = member and types.LiteLLM_TeamMembership(
            **member, litellm_budget_table=budgets.get((member.get("budget_id"),))
        )
        verdicts[token] = []
        # These three are inline in its request handler, and cannot be called.
        has_expired = "expires" in row and row["expires"].replace(tzinfo=UTC) < datetime.now(UTC)
        if key.blocked or (team and team.blocked) or has_expired:
            continue
        for model in [*router.get_model_names()]:
            with contextlib.suppress(types.ProxyException):
                await check(model, router, key, team, user, membership)
                verdicts[token].append(model)
    Path(result_path).write_text(json.dumps(verdicts))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
