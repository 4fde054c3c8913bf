"""The ops that a model's graph is made of.

Each is a module with a frozen `spec`, whose `forward` in portable PyTorch is the reference for
every kernel and runs wherever `Backend.lower` leaves the op alone. An op takes and gives
[num_rows, width] tensors in the model's dtype, with a row for each token or for each of
`Batch.logit_indices`, unless it says otherwise.
"""
