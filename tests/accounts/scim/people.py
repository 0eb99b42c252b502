"""The gateway's side: what provisioning has made of someone."""

from accounts.models import RoleBinding, User


def person(name):
    return User.objects.named(name).get()


def roles_of(name):
    bindings = RoleBinding.objects.filter(user__name=name)
    return set(bindings.values_list("role", "team__name", "source"))
