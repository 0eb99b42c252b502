from proxy.batches.models.files import File, StorageMark
from proxy.batches.models.owned import Owned, OwnedQuerySet, Owner

__all__ = ["File", "Owned", "OwnedQuerySet", "Owner", "StorageMark"]
