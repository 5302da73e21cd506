"""Plain values: fields, schemas, batches, and the conversion of what users pass.

Nothing here touches shared memory, and torch is imported only when someone asks for tensors.
"""
