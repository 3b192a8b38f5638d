"""What must not happen twice: a turn's record, its owner, and its approvals.

A turn is a batch with a `batch_id`. All that is kept here rests on one operation of the store,
`Store.create`, which makes a whole file if it is absent.
"""
