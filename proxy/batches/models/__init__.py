from proxy.batches.models.batches import Batch, LineResult
from proxy.batches.models.files import File, StorageMark
from proxy.batches.models.owned import Owned, OwnedQuerySet, Owner

__all__ = ["Batch", "File", "LineResult", "Owned", "OwnedQuerySet", "Owner", "StorageMark"]
