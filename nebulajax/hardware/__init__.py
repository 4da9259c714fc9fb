"""Kinds of device, what this machine has, and the sizes that suit each platform."""
