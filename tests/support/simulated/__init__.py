"""An engine that streams and resumes as vLLM or llama.cpp does, at a pace that a test sets.

engine = await start_simulated("llamacpp", slots=2, allowance=3)
gateway = await start_gateway(pool(), model(engine.url, engine=engine.kind))
await until_probed(gateway)
reply = gateway.chat(stream=True, messages=say("<think>A thought</think>An answer 🙂"))
first = await engine.generation(0)   # it sends three tokens, and waits
await first.step(2)
first.die()                          # or first.release()
"""

from tests.support.simulated.engine import SimulatedEngine, until_probed
from tests.support.simulated.scripts import LOST_PLACE, dictate, say, tokenize, tool_call, words

__all__ = [
    "LOST_PLACE",
    "SimulatedEngine",
    "dictate",
    "say",
    "tokenize",
    "tool_call",
    "until_probed",
    "words",
]
