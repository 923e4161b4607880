import numpy as np
from hypothesis import strategies as st
from ops.records import call, real, record

fft = np.fft
NORMS = st.sampled_from([None, "backward", "ortho", "forward"])
ANY_LENGTH = st.builds(
    call,
    st.builds(real, st.integers(2, 5), st.integers(2, 5)),
    st.none() | st.integers(1, 7),
    st.integers(-2, 1),
    NORMS,
)

for function in (fft.fft, fft.ifft, fft.rfft, fft.irfft, fft.hfft, fft.ihfft):
    record(
        function,
        call(real(2, 4)),
        call(real(5, 2), 3, 0, "ortho"),
        call(real(3), 8, norm="forward"),
        complex=function not in (fft.rfft, fft.ihfft),
        varied=ANY_LENGTH,
    )
for function in (
    *(fft.fft2, fft.ifft2, fft.rfft2, fft.irfft2),
    *(fft.fftn, fft.ifftn, fft.rfftn, fft.irfftn),
):
    record(
        function,
        call(real(2, 3, 4)),
        call(real(3, 2, 4), s=(3, 5), axes=(2, 0), norm="ortho"),
        call(real(3, 4), s=(2, -1), axes=(0, 1)),
        complex=function not in (fft.rfft2, fft.rfftn),
    )
for function in (fft.fftshift, fft.ifftshift):
    record(function, call(real(3, 4)), call(real(2, 5), -1), call(real(3, 5), (0,)), complex=True)
