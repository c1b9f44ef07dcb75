"""Judges how well each arm answers the user's examples.

In the order of use: `marking` decides whether one answer is right, `scores` turns the marks and the
losses into each arm's scores, and `gates` says when scores are a regression or break a limit.
"""
