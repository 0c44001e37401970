"""What the real run is compared with, and how examples make up the gradient that is compared."""
