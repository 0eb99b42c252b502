import pytest
from django.core.management import CommandError, call_command

from accounts.models import AuditEntry, AuditHead
from tests.support.accounts import make_key


def test_verify_names_the_first_altered_or_missing_entry(cast):
    AuditEntry.objects.filter(number=4).delete()
    with pytest.raises(CommandError, match="entry 4 is missing"):
        call_command("audit", "verify")
    AuditEntry.objects.filter(number=2).update(actor="someone else")
    with pytest.raises(CommandError, match="entry 2 was altered"):
        call_command("audit", "verify")


def test_a_kept_head_shows_that_the_end_was_cut_off(cast, capsys):
    earlier = AuditHead.objects.get()
    make_key(tags=["thesis"], owner=cast.member)
    call_command("audit", "verify")
    head = capsys.readouterr().out
    call_command("audit", "verify", head=head)
    AuditEntry.objects.filter(number__gt=earlier.number).delete()
    earlier.save()
    with pytest.raises(CommandError, match=f"entry {earlier.number + 1} is missing"):
        call_command("audit", "verify", head=head)
