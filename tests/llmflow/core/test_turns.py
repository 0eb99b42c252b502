import asyncio

from llmflow.core.turns import Turns


async def rounds_of(asked):
    """What got its turn in each round of the loop."""
    rounds = []
    while asked:
        await asyncio.sleep(0)
        rounds.append("".join(sorted(asked.pop(turn) for turn in list(asked) if turn.done())))
    return rounds


async def test_those_who_wait_alternate_at_each_level():
    turns = Turns(1)
    asked = {turns.ask(whose): whose[1] for whose in ["Na", "Na", "Na", "Nb", "Sc", "Sc"]}
    assert "".join(await rounds_of(asked)) == "acbcaa"


async def test_a_round_has_so_many_turns_and_none_is_spent_on_who_has_left():
    turns = Turns(2)
    assert [turns.take_if_free() for _ in range(3)] == [True, True, False]
    for _ in range(5):
        turns.ask("x").cancel()
    assert await rounds_of({turns.ask("x"): name for name in "abcde"}) == ["ab", "cd", "e"]
    await asyncio.sleep(0)
    assert not turns.are_in_use


async def test_a_newcomer_does_not_pass_those_who_wait():
    turns = Turns(2)
    turns.ask("x")
    assert not turns.take_if_free()
