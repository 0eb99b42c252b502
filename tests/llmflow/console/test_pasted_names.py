import pytest
from django.core.exceptions import ValidationError

from llmflow.console.ui.pasted_names import MAX_NAMES, names_in

ONE, TWO = "member-1@example.org", "member-2@example.org"


@pytest.mark.parametrize(
    "text",
    [
        f"{ONE}\n{TWO}",
        f" {ONE}, {TWO},",
        f"{ONE};{TWO};\n\n",
        f"{ONE} {TWO}",
        f"{ONE}\t{TWO}",
        f'\ufeffEmail\r\n"{ONE}"\r\n{TWO}\u00a0\u200b\r\n',
        f"- {ONE}\n2. mailto:{TWO}",
        f"One, Member <{ONE}>; Two, Member <{TWO}>",
        f'"One, Member" <{ONE}>, Member Two <{TWO}>',
        f"{ONE}, Member Two <{TWO}>",
        f"Member One <{ONE}>, {TWO}",
        f"{ONE}\n{TWO}\n{ONE.upper()}",
    ],
)
def test_a_list_is_read_however_it_was_pasted(text):
    assert names_in(text) == [ONE, TWO]


@pytest.mark.parametrize("wrong", ["Member Two", "équipe", "a<b", "x" * 129])
def test_what_is_no_name_is_pointed_out(wrong):
    with pytest.raises(ValidationError, match=wrong[:60]):
        names_in(f"{ONE}\n{wrong}")


@pytest.mark.parametrize("count", [0, MAX_NAMES + 1])
def test_the_number_of_names_is_bounded(count):
    with pytest.raises(ValidationError, match="from 1 to"):
        names_in(",".join(f"member-{number}" for number in range(count)))
