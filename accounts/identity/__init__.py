"""Recognising people: sessions, single sign-on and access tokens."""
