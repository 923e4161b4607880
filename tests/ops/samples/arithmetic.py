import numpy as np
from ops.records import broadcasting, call, positive, real, record

record(np.add, call(real(2, 3), real(3)), complex=True, varied=broadcasting(real(), real()))
record(np.power, call(positive(2, 3), real(3)), call(2.0, real()), complex=True)
