"""The gradients that the engine holds: those of the step that is under way, and any that an update has left.

In plain torch a gradient stays until `zero_grad`, and each backward pass adds to it. So it does here, unless
`Engine.step` has used it up.
"""

from zerotrain.engine.sharding.gradients import Gradients, mask
from zerotrain.engine.state.state import State
from zerotrain.engine.state.trainable import Usage


class StepGradients:
    """All ranks call the same methods in the same order."""

    def __init__(self, state: State) -> None:
        self.usage = Usage(state)
        self._state = state
        self._placement = state.placement
        self._sharded = state.sharded
        self._visible = state.sharded.visible_gradients
        # This rank's pieces of the earlier gradients, set aside while the engine makes those of further passes.
        self._carried: Gradients = {}
        self._has_seen_hooks = False

    @property
    def are_complete(self) -> bool:
        """Whether there are any, and the ranks have reduced them."""
        return self._visible.is_complete

    # Before a backward pass.

    def drop_if_cleared(self) -> bool:
        """After `zero_grad` they are freed before the forward pass. Return whether they were."""
        if not self.are_complete:
            return False
        self._visible.join()
        (are_left,) = self._placement.mesh.world.all_max(not self._visible.is_cleared)
        if not are_left:
            self.drop()
        return not are_left

    def prepare_to_add(self) -> bool:
        """Take up what the user's code has done to complete gradients. Return whether it has left any to add to."""
        self._visible.join()
        are_left = not self._visible.is_blank
        with_gradient = self._visible.take_back(are_wanted=are_left)
        if not are_left:
            self.usage = Usage(self._state)
        self.usage.overrule(with_gradient or set())
        # A hook must see each pass's own gradient, and a micro-batch that is not the last may have to be repeated.
        must_be_apart = self._has_seen_hooks or self._placement.config.accumulate > 1
        if are_left and self._placement.adapter.keeps_adding and not must_be_apart:
            return True
        if are_left:
            self._carry()
        self.discard()
        return are_left

    # After it.

    def show(self, is_last: bool) -> None:
        """Let the user's code see them in `p.grad`."""
        if not is_last:
            self._visible.show_partial(self.usage.unfrozen)
            return
        if self._carried:
            self._finish()
            self._add_carried()
        self._visible.show_complete(self._finish, self._state.loss_scale.value)

    # In the update.

    def take(self) -> Gradients:
        """This rank's pieces, as the user's code and the masks leave them."""
        with_gradient = self._visible.take_back()
        if with_gradient is not None:
            self.usage.overrule(with_gradient)
        parts = self._placement.adapter.gradients()
        gradients = {name: part for name, part in parts.items() if name in self.usage.unfrozen}
        mask(gradients, self._state.masks, self._placement.storage)
        return gradients

    def run_hooks(self, gradients: Gradients, used: set[str]) -> float:
        """Return the new sum of squares over all ranks."""
        state = self._state
        squares = self._sharded.run_gradient_hooks(gradients, used, state.masks, state.loss_scale.value)
        self._sharded.hooks.names = set()
        self._has_seen_hooks = True
        return squares

    def keep(self, used: set[str]) -> None:
        """After an update that has not changed them."""
        self._visible.show_complete(lambda: used, 1.0)
        self._visible.join()

    # Their end.

    def discard(self) -> None:
        """In the engine alone. It may write the weights as it does so."""
        self._sharded.writes.collect()
        self._placement.adapter.discard()
        self._sharded.writes.mark()

    def drop(self) -> None:
        """As `zero_grad` does."""
        self._visible.take_back(are_wanted=False)
        self.discard()
        self._carried = {}
        self.usage = Usage(self._state)
        self._visible.show_spent(())

    def lose(self, cause: str) -> None:
        """They are gone, where plain torch would keep them. So any use before `zero_grad` is refused."""
        self._visible.lose(self._visible.names(), f"{cause} Call zero_grad after optimizer.step.")
        self._visible.show_spent(())

    def _finish(self) -> set[str]:
        """Run the hooks on gradients now, and tell which parameters any rank has used."""
        hooked, *tallies = self._placement.mesh.world.all_sum(bool(self._sharded.hooks.names), *self.usage.tally())
        used = self.usage.used(tallies)
        if hooked:
            self.run_hooks(self._placement.adapter.gradients(), used)
        return used

    def _carry(self) -> None:
        storage = self._placement.storage
        pieces = self._placement.held_pieces()
        for name, own in self._placement.adapter.gradients().items():
            self._carried[name] = storage.keep(pieces[name], storage.fetch(own))

    def _add_carried(self) -> None:
        storage = self._placement.storage
        for name, own in self._placement.adapter.gradients().items():
            earlier = storage.fetch(self._carried.pop(name))
            with storage.at_hand([own]):
                own.add_(earlier.to(own.device))
