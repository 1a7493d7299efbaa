"""These bound masking, signing and tokens. docs/credentials.md lists them for operators."""

from ebpf_egress.broker.limits import KIB

MASK_TAIL_BYTES = 64 * KIB
# A decoder may keep up to one block of zstd, 128 KiB, to itself. This must be well above that.
CODED_TAIL_BYTES = 512 * KIB
SIGNED_CHUNK_BYTES = 256 * KIB

# A credential's earlier values may still be valid, so this many of them are masked too.
EARLIER_SECRETS = 4
MASKED_HOSTS = 1024
REFRESH_PAUSE_SECONDS = 1.0
