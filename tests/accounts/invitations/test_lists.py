import pytest
from django.core.exceptions import ValidationError

from accounts.invitations.lists import MAX_PEOPLE, read_list

ONE, TWO = "o'neil@example.org", "member-2@example.org"


def names_in(text):
    return [entry.name for entry in read_list(text) if entry.name]


@pytest.mark.parametrize(
    "text",
    [
        f"{ONE}\n{TWO}",
        f" {ONE}, {TWO},",
        f"{ONE};{TWO};\n\n",
        f"{ONE} {TWO}.",
        f"{ONE}\t{TWO}",
        f"{ONE}\n{TWO}\n{ONE.upper()}",
        f"o\u2019neil@example.org\r'{TWO}'",
        f'\ufeffE-mail address\r\n"{ONE}"\r\n{TWO}\u00a0\u200b\r\n',
        f"- {ONE}\n2. mailto:{TWO}",
        f"To: One, Member <{ONE}>; van Two, Member <{TWO}>",
        f'From: Lead <lead@example.org>\nTo:"One, Member" <{ONE}>,\nCc: Member Two <{TWO}>',
        f"{ONE}, Member Two <{TWO}>",
        f'"old@example.org" <{ONE}>, Two <{TWO}<mailto:{TWO}>>',
        f"Member One ({ONE})\nMember Two {TWO}",
        f"Member\tOne\t{ONE}\nMember\tTwo\t{TWO}",
        f"one,1001,{ONE}\ntwo,1002,{TWO}",
        f"Class list, autumn\n;;\nName;EMAIL;Group\nOne, M.;{ONE};a\n;;\nTwo;{TWO};b\nTotal;;2",
        f"Teacher: lead@example.org\n\nName,Student e-mail\nOne,{ONE}\nTwo,{TWO}",
        f'Name,Tutor\'s email,Email,Note\n"O, M",t@example.org,{ONE},"two\nlines"\nTwo,t@example.org,{TWO},',
        f"sep=;\nNachname;Kontakt\nOne;{ONE}\nTwo;{TWO}",
        f"| Name | Email |\n|---|---|\n| One | {ONE} |\n| Two | {TWO} |",
        f"Name\tEmail\nOne\t{ONE}\nName\tEmail\n{TWO}",
        f"{ONE}\nEmail\n{TWO}",
    ],
)
def test_a_list_gives_the_same_people_however_it_was_pasted_or_saved(text):
    assert names_in(text) == [ONE, TWO]


def test_logins_beside_addresses_are_kept_and_so_is_what_was_not_understood():
    assert names_in("u1, u2, Name <u3@x.example>") == ["u1", "u2", "u3@x.example"]
    assert names_in("Name,Login\nMember One,u1\nMember Two,u2") == ["u1", "u2"]
    entries = read_list(f"Title\nName,Email\nOne,{ONE}\nTwo,")
    assert entries == [(1, "", "Title"), (3, ONE, f"One {ONE}"), (4, "", "Two")]


def test_names_in_any_script_are_read_whole_and_once():
    names = [ONE, "Émile", "NORTH\\kay", "علی\u200cپور", "अनिल", "ada king", "weiß", "weiss", "山田", "李"]
    pasted = "\n".join(names[:-1]) + "\u3001李\nE\u0301MILE\n\u200dO'Neil@example.org\u200c"
    assert names_in(pasted) == names


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" \n;;", "No address or login"),
        (",".join(f"member-{number}" for number in range(MAX_PEOPLE + 1)), "500 people at a time"),
        (ONE.encode("utf-16").decode(errors="replace"), "not UTF-8"),
        (f"Name,Student email,Tutor email\nOne,{ONE},{TWO}", "“Student email” and “Tutor email” hold"),
        (f"One\t{ONE}\tt@example.org\nTwo\t{TWO}\tt@example.org", "Two columns hold addresses"),
        ("First name,Last name\nMember,One", "No column holds addresses"),
        ("Member\tOne\nMember\tTwo", "No column holds addresses"),
        (f'Name,Email\n"One,{ONE}\nTwo,{TWO}', "quotation mark"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_list_that_could_be_misread_is_refused_with_the_cause(text, cause):
    with pytest.raises(ValidationError, match=cause):
        read_list(text)


@pytest.mark.parametrize("text", ["Ada,King,ada@lab.example", "To: Ada\n King <ada@lab.example>"])
def test_part_of_a_name_beside_an_address_is_not_taken_for_a_login(text):
    assert [entry.name for entry in read_list(text) if entry.name] == ["ada@lab.example"]
