# moved
from pdd_stream.audit.evaluate import MIN_EVALUATOR_BYTES as LEAST_BYTES  # noqa
from pdd_stream.audit.evaluate import Evaluation as Evaluation
from pdd_stream.audit.evaluate import Evaluator as Evaluator
from pdd_stream.audit.evaluate import evaluate as evaluate
