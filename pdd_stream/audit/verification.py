# moved
from pdd_stream.audit.verify import verify as verify
