"""Regenerates docs/images/console*.png from a running gateway with made-up accounts, history and load.

With --all FOLDER, it takes every kind of page in light, in dark and at phone width instead.
"""

import argparse
import asyncio
import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import django
import httpx
from playwright.async_api import async_playwright

from tests.support.configuration import MASTER_KEY, write_config
from tests.support.slots import slots_server

DOCS = Path(__file__).parents[2] / "docs/images"
DESKTOP, PHONE = {"width": 1440, "height": 900}, {"width": 390, "height": 844}
LOOKS = {"light": ("light", DESKTOP), "dark": ("dark", DESKTOP), "phone": ("light", PHONE)}
TEAMS = {
    "university": (0.5, ["nlp", "vision", "linguistics", "teaching"]),
    "institute": (0.3, ["genomics", "climate", "materials"]),
    "hospital": (0.2, ["radiology", "trials"]),
}
# Pool, context length, and the prices of input and output.
MODELS = {
    "llama-70b": ("h100", 131072, 0.12, 1.4),
    "qwen-coder-32b": ("h100", 32768, 0.06, 0.7),
    "mistral-small": ("l40s", 32768, 0.03, 0.35),
}
POOLS = {"h100": 40, "l40s": 20}
LOAD = [("nlp", "llama-70b", 7), ("vision", "llama-70b", 4), ("radiology", "llama-70b", 8)]
LOAD += [("genomics", "llama-70b", 25), ("linguistics", "mistral-small", 13), ("climate", "mistral-small", 3)]


def configuration(engines):
    parts = ['master_key_file = "master.key"', 'cache_salt_key_file = "salt.key"']
    for org, (share, teams) in TEAMS.items():
        parts += [f'org "{org}" {{\nshare = {share}', *(f'team "{team}" {{}}' for team in teams), "}"]
    parts += [f'pool "{pool}" {{\ncapacity = {capacity}\n}}' for pool, capacity in POOLS.items()]
    for name, (pool, context, fresh, output) in MODELS.items():
        prices = f"input_per_mtok = {fresh}\ncached_per_mtok = {fresh / 10:.3f}\noutput_per_mtok = {output}"
        parts += [f'model "{name}" {{\npool = "{pool}"\ncontext_length = {context}\ncost {{\n{prices}\n}}']
        for number, url in engines[pool].items():
            parts += [f'upstream "node-{number}" {{\nbase_url = "{url}"\nmax_active = 20\n}}']
        parts += ["}"]
    return "\n".join(parts)


async def capture(url, shots, secrets):
    from tests.support.browser import ARGUMENTS, new_page

    limits = httpx.Limits(max_connections=None)
    async with (
        async_playwright() as playwright,
        httpx.AsyncClient(timeout=None, limits=limits, trust_env=False) as client,
    ):
        calls = []
        for team, model, count in LOAD:
            body = {"model": model, "user": team, "messages": [{"role": "user", "content": "Hello"}]}
            options = {"json": body, "headers": {"authorization": f"Bearer {secrets[team]}"}}
            calls += [
                asyncio.create_task(client.post(f"{url}/v1/chat/completions", **options))
                for _ in range(count)
            ]
            await asyncio.sleep(0.2)
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"), args=ARGUMENTS)
        page = await new_page(browser, device_scale_factor=1.5)
        await page.request.post(f"{url}/console/sign-in", form={"secret": MASTER_KEY})
        for path, look, file in shots:
            await page.emulate_media(color_scheme=LOOKS[look][0])
            await page.set_viewport_size(LOOKS[look][1])
            await page.goto(f"{url}/console/{path}")
            await page.evaluate("document.fonts.ready.then(() => new Promise(requestAnimationFrame))")
            if path == "fair-share":
                await page.get_by_text("Live", exact=True).wait_for()
            # The sidebar is as tall as the window, so the window must be as tall as the page.
            height = await page.evaluate("document.documentElement.scrollHeight")
            await page.set_viewport_size(LOOKS[look][1] | {"height": height})
            await page.screenshot(path=file)
            assert not page.problems, (path, page.problems)
            print(file)
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", type=Path, metavar="FOLDER")
    every = parser.parse_args().all
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        folder = Path(scratch)
        urls = [stack.enter_context(slots_server(folder / f"{n}.log", 20, 600))[0] for n in range(3)]
        base = configuration({"h100": {1: urls[0], 2: urls[1]}, "l40s": {3: urls[2]}})
        os.environ |= {"LLMFLOW_CONFIG": str(write_config(folder, base=base))}
        os.environ["DJANGO_SETTINGS_MODULE"] = "llmflow.settings"
        django.setup()
        from tests.benchmarks.showcase import seed
        from tests.support.serve import serving

        secrets, pages = seed()
        shots = [("", "light", DOCS / "console.png"), ("fair-share", "dark", DOCS / "console-fair-share.png")]
        if every:
            shots = [
                (path, look, every / f"{name}-{look}.png") for name, path in pages.items() for look in LOOKS
            ]
        with serving(folder, base=base) as served:
            asyncio.run(capture(served.url, shots, secrets))


if __name__ == "__main__":
    main()
