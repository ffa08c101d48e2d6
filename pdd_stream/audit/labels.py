# moved
from pdd_stream.audit.evaluate import check_unlearned as check_unlearned
from pdd_stream.audit.evaluate import find_faults as faults_in  # noqa
