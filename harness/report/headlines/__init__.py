"""What each kind of report says first: the result, the reason, and what to do.

The terminal, the page and the Markdown show the same `Headline`. Its result says whether the SLO is met, and whether
that changed, before anything else.
"""
