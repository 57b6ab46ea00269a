"""The secure sum of Bonawitz et al. (2017), with no transport: docs/secure-sum.md. Private."""

from fedsketch.privacy.secure_sum.grid import Grid
from fedsketch.privacy.secure_sum.member import Member
from fedsketch.privacy.secure_sum.summer import Abandoned, Summer
from fedsketch.privacy.secure_sum.terms import MOST_MEMBERS, Terms, require_sound

__all__ = ["MOST_MEMBERS", "Abandoned", "Grid", "Member", "Summer", "Terms", "require_sound"]
