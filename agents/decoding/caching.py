from agents.decoding.decoder import RowDecoder as RowDecoder  # noqa: F401  SHIM
from agents.decoding.decoder import check_cache as check_cache  # noqa: F401  SHIM
from agents.decoding.decoder import decoder_class as decoder_class  # noqa: F401  SHIM
