"""Names that the emulated EC2 and its tests share. Importing them needs no moto."""

REGION = "us-west-2"
ZONES = ("us-west-2a", "us-west-2b")
IMAGE = "ami-0123456789abcdef0"
SOLD_OUT = "InsufficientInstanceCapacity"
# The start of the message of an AuthFailure that is not about credentials.
NOT_SHARED = "Not authorized for images"
# The emulator takes this access key to be of a second account.
OTHER_KEY, OTHER_ACCOUNT = "another", "210987654321"
