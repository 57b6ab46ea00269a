"""The secure sum of Bonawitz et al. (2017), with no transport: docs/secure-sum.md. Private."""

from fedsketch.privacy.secure_sum.grid import Grid
from fedsketch.privacy.secure_sum.member import Member
from fedsketch.privacy.secure_sum.server import SecureSumServer
from fedsketch.privacy.secure_sum.terms import MOST_MEMBERS, SumTerms, require_sound

__all__ = ["MOST_MEMBERS", "Grid", "Member", "SecureSumServer", "SumTerms", "require_sound"]
