"""Recover a complex image from the intensities of its masked diffraction patterns.

The gradient of a real loss in a complex argument points uphill, so plain descent works.
"""

import numpy as np

import parallel_ad as pad


def intensities(image, masks):
    return np.abs(np.fft.fft2(masks * image, norm="ortho")) ** 2


def misfit(image, masks, measured):
    return np.sum((np.sqrt(intensities(image, masks)) - np.sqrt(measured)) ** 2) / len(masks)


def experiment(size=16, patterns=8):
    """A bright spot with a twisting phase, and the random masks that it is seen through."""
    x, y = np.meshgrid(*[np.linspace(-1, 1, size)] * 2)
    image = np.exp(-(x**2) - y**2 + 3j * x * y)
    masks = np.exp(2j * np.pi * np.random.default_rng(0).random((patterns, size, size)))
    return image, masks


def recover(masks, measured, steps=300):
    gradient = pad.grad(misfit)
    image = np.ones(masks.shape[1:], complex)
    for _ in range(steps):
        image -= 0.5 * gradient(image, masks, measured)
    return image


def relative_error(found, image):
    """Intensities cannot tell a global phase, so that is taken out first."""
    aligned = found * np.exp(1j * np.angle(np.vdot(found, image)))
    return np.linalg.norm(aligned - image) / np.linalg.norm(image)


if __name__ == "__main__":
    image, masks = experiment()
    found = recover(masks, intensities(image, masks))
    print(f"relative error {relative_error(found, image):.1e}")
