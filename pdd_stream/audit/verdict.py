# moved
from pdd_stream.audit.verify import Verification as Verification
