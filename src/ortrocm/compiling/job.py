"""One program to be had, and all that it takes to make it."""

from dataclasses import dataclass, replace

from ortrocm.compiling import cache_key
from ortrocm.compiling.cache_key import FileState, Ingredients, Piece, Shapes, Variant


@dataclass
class Job:
    """Its key is whole."""

    ingredients: Ingredients
    piece: Piece
    folder: str  # The provider's, for external weights.
    shaped: frozenset[str]  # The inputs whose shapes the provider has set.
    file_states: list[FileState]  # From before MIGraphX read those weights.

    # What the look into the cache has shown.
    uses_cache: bool = True
    replaces_entry: bool = False
    second_try: bool = False  # MIGraphX has failed to load this program once.

    @property
    def key(self) -> str:
        return self.ingredients.key

    @property
    def variant(self) -> Variant:
        return self.ingredients.variant

    def confirm(self) -> None:
        """Raises Uncacheable if the key has not stayed true."""
        self.piece.confirm_files(self.file_states)
        cache_key.variables()

    def with_shapes(self, shapes: Shapes) -> "Job":
        """The job that the same provider will have for other shapes. It may raise Uncacheable."""
        ingredients = replace(self.ingredients, variant=replace(self.variant, shapes=shapes))
        # The provider sets only the shapes that have changed, and any of them may have now.
        shaped = frozenset(name for name, _ in shapes)
        return Job(ingredients, self.piece, self.folder, shaped, self.piece.file_states())
