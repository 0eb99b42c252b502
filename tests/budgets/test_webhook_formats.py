import pytest

from budgets.alerts import channels
from budgets.alerts.webhook_formats import body_for
from llmflow.core.config.schema.dependencies import Alerts

ALERT = {"id": "alert-1", "text": "The budget of team a_b_c is spent"}
NO_MENTIONS = {"allowed_mentions": {"parse": []}}


@pytest.mark.parametrize(
    ("url", "fields"),
    [
        ("https://prod-1.westeurope.logic.azure.com:443/workflows/1?sig=2", {*ALERT, "type", "attachments"}),
        (
            "https://default1.2.environment.api.powerplatform.com/powerautomate/1",
            {*ALERT, "type", "attachments"},
        ),
        ("https://chat.googleapis.com/v1/spaces/1/messages", {"text"}),
        ("https://discord.com/api/webhooks/1/2", {"content", "allowed_mentions"}),
        ("https://discord.com/api/webhooks/1/2/slack", {*ALERT, *NO_MENTIONS}),
        ("https://discord.com.example/hook", {*ALERT}),
    ],
)
def test_the_format_follows_the_webhooks_host(url, fields):
    assert set(body_for(Alerts(webhook_url=url), ALERT)) == fields


async def test_teams_gets_an_adaptive_card_whose_text_stays_text(configure, engine):
    await channels.post(
        ALERT, configure(f'alerts {{\nwebhook_url = "{engine.url}/a"\nwebhook_format = "teams"\n}}')
    )
    body = engine.received[0].body
    (attachment,) = body["attachments"]
    assert (body["type"], attachment["contentType"]) == ("message", "application/vnd.microsoft.card.adaptive")
    assert attachment["content"]["type"] == "AdaptiveCard"
    assert attachment["content"]["body"][0]["inlines"] == [{"type": "TextRun", "text": ALERT["text"]}]


@pytest.mark.parametrize(
    ("url", "sent"),
    [
        ("https://hooks.slack.com/services/T/B/1", {"text": "&lt;!here&gt; `@all` &amp;", "mrkdwn": False}),
        (f"https://chat.example/team/hooks/{'a1' * 13}", {"text": "`(!here) '@all' &`"}),
        ("https://chat.googleapis.com/v1/spaces/1/messages", {"text": "`(!here) '@all' &`"}),
        ("https://discord.com/api/webhooks/1/2", {"content": "`(!here) '@all' &`", **NO_MENTIONS}),
        ("https://discord.com/api/webhooks/1/2/slack", {"text": "`(!here) '@all' &`", **NO_MENTIONS}),
    ],
)
def test_a_name_cannot_call_a_whole_channel(url, sent):
    assert body_for(Alerts(webhook_url=url), {"text": "<!here> `@all` &"}) == sent
